"""For auditors: the past, exports, their verification and replay, and restoring from them."""
