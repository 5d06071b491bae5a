"""These commands help someone who has just installed Giveway."""
