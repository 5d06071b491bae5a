# The least that a Job needs. It holds one GPU for a minute.
apiVersion: batch/v1
kind: Job
metadata:
  name: first
spec:
  template:
    spec:
      schedulerName: giveway
      priorityClassName: giveway-experiment
      restartPolicy: Never
      containers:
        - name: wait
          image: busybox
          command: [sleep, "60"]
          resources:
            limits: {nvidia.com/gpu: 1}
