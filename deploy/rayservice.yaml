# `distgp serve` on Kubernetes, with KubeRay 1.6 or later: a head and two replicas, which follow prompts on S3.
# Replace YOUR_IMAGE (built from deploy/Dockerfile) and YOUR_BUCKET, then:
#
#   kubectl create secret generic distgp-storage --from-env-file=aws.env    # AWS_ACCESS_KEY_ID and the like
#   kubectl create secret generic distgp-token --from-literal=DISTGP_TOKEN="$(openssl rand -hex 32)"
#   kubectl apply --filename deploy/rayservice.yaml
#
# Clients send that token to the service distgp-serve-svc, on port 8000. It is plain HTTP: end TLS in an ingress.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: distgp
spec:
  serveConfigV2: |
    applications:
      - name: distgp
        import_path: distgp.cluster.serve:application
        args:
          prompts: s3://YOUR_BUCKET/reddit/prompts
          replicas: 2

  rayClusterConfig:
    rayVersion: 2.61.0
    # Ray's own token, which is not the clients'. KubeRay makes it and gives it to every pod.
    authOptions: {mode: token}

    # Without CPUs the head gets no replica.
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: head
              image: &image YOUR_IMAGE
              securityContext: &container-security
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              envFrom: &secrets
                - secretRef: {name: distgp-storage}
                - secretRef: {name: distgp-token}
              resources:
                limits: {cpu: "1", memory: 4Gi}

    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        # One replica a pod. The second core is for Ray's proxy, and for taking up an append.
        rayStartParams: {num-cpus: "1"}
        template:
          spec:
            securityContext: *pod-security
            containers:
              - name: replica
                image: *image
                securityContext: *container-security
                envFrom: *secrets
                volumeMounts:
                  - {name: cache, mountPath: /home/ray/.cache}
                resources:
                  limits: {cpu: "2", memory: 8Gi}
            volumes:
              - name: cache
                emptyDir: {sizeLimit: 50Gi}
