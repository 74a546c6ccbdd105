"""Texts, tables and pictures as samples, through a checkpoint's processor."""
