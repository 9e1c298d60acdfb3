"""Text, tables and chats, as people save them."""
