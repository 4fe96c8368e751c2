"""The Vercel AI SDK's ``UIMessage``, which is what a chat page holds."""
