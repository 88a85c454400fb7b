"""All that talks to Prefect, apart from the flows and the tasks themselves."""
