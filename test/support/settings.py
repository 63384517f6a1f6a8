def sets(*texts):
    """The command's options for these settings, which spaces also separate."""
    return [f"--set={setting}" for text in texts for setting in text.split()]
