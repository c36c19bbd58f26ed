"""DC optimal power flow: loads in, dispatch out."""
