# For KubeRay 1.6 or later. Set the image and the two URLs, then: kubectl apply -f cluster/rayjob.yaml
# The pods take their bucket credentials from their service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hgclr
spec:
  entrypoint: >-
    hgclr train --data s3://BUCKET/dataset --out s3://BUCKET/runs/first --train.batch-size 256
    --cluster.device cuda --cluster.workers 16 --cluster.min-workers 8 --cluster.wait-seconds 3600
  backoffLimit: 3 # Creates a new cluster if the head is lost. The same command then resumes the run.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # The operator generates a random token and stores it in a Secret.
    headGroupSpec: # The head runs the driver, so keep it off preemptible nodes.
      serviceType: ClusterIP # The dashboard is reachable only through kubectl port-forward.
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/hgclr-dist:TAG
              securityContext: &unprivileged
                runAsNonRoot: true
                allowPrivilegeEscalation: false
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                securityContext: *unprivileged
                resources:
                  limits: {cpu: "48", memory: 256Gi, nvidia.com/gpu: "8"}
