# Two pods of 8 GPUs. Set the image, which must have jaxcp, and the claim, which all pods must be able to write.
# For a gated model or for Weights & Biases, make the secret that the pods read:
#   kubectl create secret generic jaxcp --from-literal=HF_TOKEN=... --from-literal=WANDB_API_KEY=...
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jaxcp
spec:
  failurePolicy:
    maxRestarts: 20    # for crashes; a restart resumes from the newest checkpoint
    rules:
      - action: FailJobSet    # bad input does not get better
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["exit code 2 matching"]
      - action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob    # a pod that was preempted, evicted or drained
                onPodConditions: [{type: DisruptionTarget, status: "True"}]
              - action: FailJob    # the other pods then exit with 75, and one of them may be the first to end
                onExitCodes: {operator: In, values: [2, 75]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 600    # for a step and a save
              containers:
                - name: jaxcp
                  image: YOUR_IMAGE
                  workingDir: /shared
                  command: [jaxcp, train, --config, configs/llama3_8b_128k.yaml]
                  args: [parallel.fsdp=auto, data.batch_size=2, data.cache_dir=cache]
                  env:
                    - {name: JAX_COORDINATOR_ADDRESS, value: "jaxcp-workers-0-0.jaxcp:61000"}
                    - {name: JAX_NUM_PROCESSES, value: "2"}
                    - name: HF_TOKEN
                      valueFrom: {secretKeyRef: {name: jaxcp, key: HF_TOKEN, optional: true}}
                    - name: WANDB_API_KEY
                      valueFrom: {secretKeyRef: {name: jaxcp, key: WANDB_API_KEY, optional: true}}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - name: shm    # NCCL needs more shared memory than a container's 64 MB
                  emptyDir: {medium: Memory}
                - name: shared
                  persistentVolumeClaim: {claimName: YOUR_CLAIM}
