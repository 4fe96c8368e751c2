"""Keeps AI agents' conversations, and hands back history that fits a token budget."""
