# A Job that saves when it gets notice, gives way, and resumes.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
spec:
  backoffLimit: 1
  podFailurePolicy:  # An eviction is not a failure.
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      annotations:
        giveway.dev/checkpoint: on-notice
    spec:
      schedulerName: giveway
      priorityClassName: giveway-experiment
      restartPolicy: Never
      containers:
        - name: train
          image: busybox
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: giveway, mountPath: /etc/giveway}
            - {name: work, mountPath: /work}
          command:
            - sh
            - -c
            - |
              trap 'exit 143' TERM
              step=$(cat /work/step 2>/dev/null || echo 0)
              until [ -e /work/enough ] || [ $step -ge 600 ]; do
                if [ -s /etc/giveway/notice ]; then
                  echo $step > /work/step
                  echo "saved $step: $(cat /etc/giveway/notice)" >> /work/log
                  # Wait to be evicted. To exit now would count as the Job's own failure.
                  while [ -s /etc/giveway/notice ]; do sleep 1; done
                fi
                sleep 1
                step=$((step + 1))
                echo "step $step" >> /work/log
              done
      volumes:
        - name: giveway
          downwardAPI:
            items:
              - path: notice
                fieldRef: {fieldPath: "metadata.annotations['giveway.dev/notice']"}
        - name: work
          persistentVolumeClaim: {claimName: sweep}
