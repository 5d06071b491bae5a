# A Job whose script uses giveway.checkpoint. Name your image, and a claim for its checkpoints.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  podFailurePolicy:  # An eviction is not a failure.
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations: {giveway.dev/checkpoint: on-notice}
    spec:
      schedulerName: giveway
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example.com/train
          command: [python, train_pytorch.py, "500"]
          env: [{name: GIVEWAY_CHECKPOINT_DIR, value: /work/train}]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: giveway, mountPath: /etc/giveway}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: checkpoints}
        - name: giveway
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: giveway}
              - downwardAPI:
                  items:
                    - path: notice
                      fieldRef: {fieldPath: "metadata.annotations['giveway.dev/notice']"}
                    - path: report-to
                      fieldRef: {fieldPath: "metadata.annotations['giveway.dev/report-to']"}
