apiVersion: v2
name: levee
description: An HTTP read-through cache gateway that keeps origins alive
type: application
version: 0.1.0
appVersion: 0.1.0
