"""Job files: fit, check, project and publish, unattended and as often as wanted."""
