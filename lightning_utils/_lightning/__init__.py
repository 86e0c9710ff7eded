"""Every private name of Lightning that we rely on."""
