# jobs/reddit.yaml on Kubernetes, with KubeRay 1.6 or later: a head and four GPU trainers.
# Replace YOUR_IMAGE (built from deploy/Dockerfile) and YOUR_BUCKET, then:
#
#   kubectl create secret generic distgp-storage --from-env-file=aws.env    # AWS_ACCESS_KEY_ID and the like
#   kubectl apply --filename deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distgp-reddit
spec:
  entrypoint: >-
    distgp run /opt/distgp/jobs/reddit.yaml --out s3://YOUR_BUCKET/reddit
    --address auto --workers 4 --device cuda
  # A retry gets a new cluster, and goes on from the finished stages and the last checkpoint in --out.
  backoffLimit: 2
  activeDeadlineSeconds: 14400
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300

  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: &image YOUR_IMAGE
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: "1", memory: 1Gi}

  rayClusterSpec:
    rayVersion: 2.61.0
    # KubeRay makes the token, keeps it in a Secret and gives it to every pod.
    authOptions: {mode: token}

    # The head runs the driver. Without CPUs it gets neither trainers nor shards.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: *pod-security
          containers:
            - name: head
              image: *image
              securityContext: *container-security
              envFrom: &storage
                - secretRef: {name: distgp-storage}
              # The host cache, and on the head the downloaded dataset.
              volumeMounts: &mounts
                - {name: cache, mountPath: /home/ray/.cache}
              resources:
                limits: {cpu: "2", memory: 16Gi}
          volumes: &volumes
            - name: cache
              emptyDir: {sizeLimit: 50Gi}

    workerGroupSpecs:
      - groupName: trainers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: trainer
                image: *image
                securityContext: *container-security
                envFrom: *storage
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
            volumes: *volumes

      # For a graph that no pod's memory holds, raise all three counts. Placement follows, and spreads shard actors
      # over all pods that have CPUs.
      - groupName: shards
        replicas: 0
        minReplicas: 0
        maxReplicas: 0
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            containers:
              - name: shard
                image: *image
                securityContext: *container-security
                envFrom: *storage
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "16", memory: 64Gi}
            volumes: *volumes
