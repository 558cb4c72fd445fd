"""From the graph that Dynamo captures to the ATen graph that the passes take."""
