"""This package turns a JobSpec into ordinary Jobs, and creates them with the user's own rights.

`checks` refuses what cannot work, `pod_template` reads the user's pod, and `sizing` divides the
GPUs among nodes. `pod` and `manifests` write the objects, `verdict` waits for what the cluster
makes of them, and `submission` takes those steps in order.
"""
