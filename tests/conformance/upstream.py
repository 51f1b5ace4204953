"""The server that the conformance suite describes, on stdio. It speaks whichever era it is first spoken to in."""

import base64
import io
import json
import warnings
import wave

import anyio
import mcp_types as types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, PromptsListChanged, ToolsListChanged
from mcp.shared.exceptions import MCPDeprecationWarning, MCPError

ELICIT, SAMPLE, LIST_ROOTS = "elicitation/create", "sampling/createMessage", "roots/list"
CAPABILITY_FOR = {ELICIT: "elicitation", SAMPLE: "sampling", LIST_ROOTS: "roots"}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
IMAGE = {"type": "image", "data": PIXEL, "mimeType": "image/png"}
ROOTS = {"method": LIST_ROOTS, "params": {}}
RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "This is the content of the static text resource."},
    "test://static-binary": {"mimeType": "image/png", "blob": PIXEL},
    "test://watched-resource": {"mimeType": "text/plain", "text": "Nothing has happened yet."},
}
PROMPT_ARGUMENTS = {
    "test_prompt_with_arguments": ["arg1", "arg2"],
    "test_prompt_with_embedded_resource": ["resourceUri"],
}


def text(words):
    return {"type": "text", "text": words}


def embedded(uri, kind, words):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": kind, "text": words}}


def silence():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 1, 8000, 0, "NONE", ""))
        writer.writeframes(b"\x80" * 8)
    return {"type": "audio", "data": base64.b64encode(sound.getvalue()).decode(), "mimeType": "audio/wav"}


def form(**fields):
    properties = {name: {"type": kind} for name, kind in fields.items()}
    return {"type": "object", "properties": properties, "required": list(fields)}


def elicitation(message, **fields):
    return {"method": ELICIT, "params": {"message": message, "requestedSchema": form(**fields)}}


def sampling(prompt):
    return {"method": SAMPLE, "params": {"messages": [{"role": "user", "content": text(prompt)}], "maxTokens": 100}}


def titled(*titles):
    return [{"const": f"value{number}", "title": title} for number, title in enumerate(titles, 1)]


NAME = elicitation("What is your name?", name="string")
INPUT_SCHEMAS = {
    "test_sampling": form(prompt="string"),
    "test_elicitation": form(message="string"),
    "test_mirrored_argument": {
        "type": "object",
        "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
    },
}


class Asks(Exception):
    """Ends a request with `input_required`."""

    def __init__(self, questions, state):
        self.result = types.InputRequiredResult.model_validate({"inputRequests": questions, "requestState": state})


class Request:
    """One `tools/call` or `prompts/get`. Each `test_` method is a tool or prompt, and returns its content blocks."""

    def __init__(self, context, params, changes):
        self.session, self.params, self.changes = context.session, params, changes

    @classmethod
    def described(cls):
        return {name: method.__doc__ for name, method in vars(cls).items() if name.startswith("test_")}

    async def blocks(self):
        if self.params.name not in self.described():
            raise MCPError(types.INVALID_PARAMS, f"There is no {self.params.name}.")
        return await getattr(self, self.params.name)(**self.params.arguments or {})

    def answers(self, state=None, **questions):
        """The answers as text, once the caller has given them all."""
        given = self.params.input_responses or {}
        if not questions.keys() <= given.keys():
            raise Asks(questions, state)
        if self.params.request_state != state:
            raise MCPError(types.INVALID_PARAMS, "This is not the requestState that was given out.")
        return " ".join(given[name].model_dump_json(exclude_none=True) for name in questions)

    def can(self, method):
        return getattr(self.session.client_capabilities, CAPABILITY_FOR[method], None) is not None


class Tool(Request):
    async def test_simple_text(self):
        """Returns text."""
        return [text("This is a simple text response for testing.")]

    async def test_image_content(self):
        """Returns an image."""
        return [IMAGE]

    async def test_audio_content(self):
        """Returns a sound."""
        return [silence()]

    async def test_embedded_resource(self):
        """Returns a resource."""
        return [embedded("test://embedded-resource", "text/plain", "This is an embedded resource content.")]

    async def test_multiple_content_types(self):
        """Returns text, an image and a resource."""
        data = embedded("test://mixed-content-resource", "application/json", json.dumps({"test": "data", "value": 123}))
        return [text("Multiple content types test:"), IMAGE, data]

    async def test_error_handling(self):
        """Fails."""
        raise ValueError("This tool intentionally returns an error for testing")

    async def test_tool_with_logging(self):
        """Logs three lines."""
        for line in ("Tool execution started", "Tool processing data", "Tool execution completed"):
            await self.session.send_log_message("info", line)
            await anyio.sleep(0.05)
        return [text("Logged.")]

    async def test_logging_tool(self):
        """Logs one line."""
        await self.session.send_log_message("info", "A line for those who asked.")
        return [text("Logged.")]

    async def test_tool_with_progress(self):
        """Reports progress three times."""
        for done in (0, 50, 100):
            await self.session.report_progress(done, 100)
            await anyio.sleep(0.05)
        return [text("Progressed.")]

    async def test_sampling(self, prompt):
        """Asks the caller's model, with a request."""
        message = types.SamplingMessage(role="user", content=types.TextContent(text=prompt))
        answer = await self.session.create_message([message], max_tokens=100)
        return [text(f"LLM response: {answer.content.text}")]

    async def test_elicitation(self, message):
        """Asks the caller's user, with a request."""
        answer = await self.session.elicit_form(message, form(username="string", email="string"))
        return [text(f"User response: action={answer.action}, content={answer.content}")]

    async def test_elicitation_sep1034_defaults(self):
        """Asks for a form in which every field has a default."""
        return await self._fill_in(
            name={"type": "string", "default": "John Doe"},
            age={"type": "integer", "default": 30},
            score={"type": "number", "default": 95.5},
            status={"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
            verified={"type": "boolean", "default": True},
        )

    async def test_elicitation_sep1330_enums(self):
        """Asks for a form with every kind of choice."""
        options = {"type": "string", "enum": ["option1", "option2", "option3"]}
        return await self._fill_in(
            untitledSingle=options,
            titledSingle={"type": "string", "oneOf": titled("First Option", "Second Option", "Third Option")},
            legacyEnum={"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
            untitledMulti={"type": "array", "items": options},
            titledMulti={"type": "array", "items": {"anyOf": titled("First Choice", "Second Choice", "Third Choice")}},
        )

    async def _fill_in(self, **properties):
        answer = await self.session.elicit_form("Fill this in.", {"type": "object", "properties": properties})
        return [text(f"Elicitation completed: action={answer.action}, content={answer.content}")]

    async def test_mirrored_argument(self, region):
        """Takes an argument that a modern caller repeats in a header."""
        return [text(region)]

    async def test_missing_capability(self):
        """Works only for a caller that can sample."""
        if not self.can(SAMPLE):
            needs = {"requiredCapabilities": {"sampling": {}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, "This tool needs sampling.", needs)
        return [text("The caller can sample.")]

    async def test_streaming_elicitation(self):
        """Reports progress, and then needs input."""
        await self.session.report_progress(1, 2)
        return [text(self.answers(user_name=NAME))]

    async def test_trigger_tool_change(self):
        """Announces that the tools have changed."""
        await self.changes.publish(ToolsListChanged())
        return [text("Announced.")]

    async def test_trigger_prompt_change(self):
        """Announces that the prompts have changed."""
        await self.changes.publish(PromptsListChanged())
        return [text("Announced.")]

    async def test_input_required_result_elicitation(self):
        """Needs the user's name."""
        return [text(f"Hello, {self.answers(user_name=NAME)}!")]

    async def test_input_required_result_sampling(self):
        """Needs an answer of the caller's model."""
        return [text(self.answers(capital_question=sampling("What is the capital of France?")))]

    async def test_input_required_result_list_roots(self):
        """Needs the caller's roots."""
        return [text(self.answers(client_roots=ROOTS))]

    async def test_input_required_result_request_state(self):
        """Needs a confirmation, and its own state back."""
        return [text("state-ok " + self.answers("unconfirmed", confirm=elicitation("Please confirm", ok="boolean")))]

    async def test_input_required_result_tampered_state(self):
        """Refuses any state but its own."""
        return await self.test_input_required_result_request_state()

    async def test_input_required_result_multiple_inputs(self):
        """Needs three kinds of input at once."""
        return [text(self.answers("all", user_name=NAME, greeting=sampling("Generate a greeting"), client_roots=ROOTS))]

    async def test_input_required_result_multi_round(self):
        """Needs two answers, one after the other."""
        if self.params.request_state != "second":
            self.answers("first", step1=elicitation("Step 1: What is your name?", name="string"))
        return [text(self.answers("second", step2=elicitation("Step 2: What is your favorite color?", color="string")))]

    async def test_input_required_result_capabilities(self):
        """Needs whatever the caller can give."""
        questions = {"user_name": NAME, "greeting": sampling("Generate a greeting"), "client_roots": ROOTS}
        return [text(self.answers(**{name: one for name, one in questions.items() if self.can(one["method"])}))]


class Prompt(Request):
    async def test_simple_prompt(self):
        """One line."""
        return [text("This is a simple prompt for testing.")]

    async def test_prompt_with_arguments(self, arg1, arg2):
        """One line, with the arguments in it."""
        return [text(f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'")]

    async def test_prompt_with_embedded_resource(self, resourceUri):
        """A resource, and a line about it."""
        resource = embedded(resourceUri, "text/plain", "Embedded resource content for testing.")
        return [resource, text("Please process the embedded resource above.")]

    async def test_prompt_with_image(self):
        """An image, and a line about it."""
        return [IMAGE, text("Please analyze the image above.")]

    async def test_input_required_result_prompt(self):
        """Needs a context from the user."""
        return [text(self.answers(user_context=elicitation("What context should the prompt use?", context="string")))]


class Handlers:
    def __init__(self):
        self.changes = InMemorySubscriptionBus()

    async def list_tools(self, context, params):
        tools = [
            types.Tool(name=name, description=about, input_schema=INPUT_SCHEMAS.get(name, form()))
            for name, about in Tool.described().items()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, context, params):
        try:
            return types.CallToolResult(content=await Tool(context, params, self.changes).blocks())
        except Asks as asks:
            return asks.result
        except ValueError as error:
            return types.CallToolResult(content=[text(str(error))], is_error=True)

    async def list_prompts(self, context, params):
        prompts = [
            {
                "name": name,
                "description": about,
                "arguments": [{"name": one, "required": True} for one in PROMPT_ARGUMENTS.get(name, [])],
            }
            for name, about in Prompt.described().items()
        ]
        return types.ListPromptsResult(prompts=prompts)

    async def get_prompt(self, context, params):
        try:
            blocks = await Prompt(context, params, self.changes).blocks()
        except Asks as asks:
            return asks.result
        return types.GetPromptResult(messages=[{"role": "user", "content": block} for block in blocks])

    async def list_resources(self, context, params):
        listed = [{"uri": uri, "name": uri.removeprefix("test://"), "description": "A sample."} for uri in RESOURCES]
        return types.ListResourcesResult(resources=listed)

    async def list_templates(self, context, params):
        template = types.ResourceTemplate(uri_template="test://template/{id}/data", name="template")
        return types.ListResourceTemplatesResult(resource_templates=[template])

    async def read_resource(self, context, params):
        match params.uri.split("/"):
            case _ if params.uri in RESOURCES:
                content = RESOURCES[params.uri]
            case "test:", "", "template", id, "data":
                data = {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}
                content = {"mimeType": "application/json", "text": json.dumps(data)}
            case _:
                raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": params.uri})
        return types.ReadResourceResult(contents=[{"uri": params.uri} | content])

    async def complete(self, context, params):
        words = [word for word in ("paris", "park", "party") if word.startswith(params.argument.value)]
        return types.CompleteResult(completion=types.Completion(values=words))

    async def accept(self, context, params):
        return types.EmptyResult()


async def main():
    warnings.simplefilter("ignore", MCPDeprecationWarning)  # the suite tests logging and sampling all the same
    handlers = Handlers()
    server = Server(
        "conformance-upstream",
        version="1",
        instructions="Each tool is one scenario.",
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_list_prompts=handlers.list_prompts,
        on_get_prompt=handlers.get_prompt,
        on_list_resources=handlers.list_resources,
        on_list_resource_templates=handlers.list_templates,
        on_read_resource=handlers.read_resource,
        on_completion=handlers.complete,
        on_subscribe_resource=handlers.accept,
        on_unsubscribe_resource=handlers.accept,
        on_set_logging_level=handlers.accept,
        on_subscriptions_listen=ListenHandler(handlers.changes),
    )
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options(NotificationOptions(True, True, True)))


if __name__ == "__main__":
    anyio.run(main)
