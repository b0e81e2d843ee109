"""Plug-ins that make an unedited inference engine run on hipkv. See docs/engines.md."""
