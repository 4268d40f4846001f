"""The search for nodes to keep in fp32."""
