"""All that Sapwood knows of chat templates: how a conversation is rendered, and a reply read and written."""
