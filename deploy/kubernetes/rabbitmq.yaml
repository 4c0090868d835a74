# For the RabbitMQ Cluster Operator. If you have a cluster already, add `additionalConfig` and `override` to it and leave this file out.
apiVersion: rabbitmq.com/v1beta1
kind: RabbitmqCluster
metadata:
  name: rabbitmq
spec:
  replicas: 3
  # The operator's default. The hook below repeats it.
  terminationGracePeriodSeconds: 604800
  rabbitmq:
    # Any other locator may make a temporary queue again on the very broker that it is being carried off.
    additionalConfig: |
      queue_leader_locator = client-local
  override:
    statefulSet:
      spec:
        template:
          spec:
            containers:
              - name: rabbitmq
                lifecycle:
                  # This replaces the operator's hook, so its first and last commands are the operator's.
                  preStop:
                    exec:
                      command:
                        - /bin/bash
                        - -c
                        - |
                          # The whole cluster is being deleted.
                          if [ -n "$(cat /etc/pod-info/skipPreStopChecks)" ]; then exit 0; fi

                          admin=warren-admin:15680
                          broker=$MY_POD_NAME.$K8S_SERVICE_NAME:5672
                          deadline=180
                          # The image has no curl. printf is built into bash, so no process list shows the token.
                          ask() {
                            answer=$(
                              printf '%s HTTP/1.0\r\nHost: %s\r\nAuthorization: Bearer %s\r\nContent-Length: 0\r\n\r\n' \
                                "$2" "$admin" "$(cat /etc/warren/token)" |
                                timeout "$1" openssl s_client -quiet -verify_quiet -verify_return_error \
                                  -CAfile /etc/warren/ca.crt -verify_hostname "${admin%:*}" -connect "$admin" 2>&1
                            )
                            [[ $answer == *"HTTP/1.1 200 "* ]]
                          }
                          # Only a proxy that has just answered is waited for. Each try may reach another.
                          for try in 1 2 3; do
                            ask 3 "GET /readyz" && left=$((deadline - SECONDS)) && ((left > 0)) &&
                              ask "$left" "POST /api/nodes/main/drain?broker=$broker" && outcome=drained && break
                            outcome="did not drain"
                            ((try < 3 && SECONDS < deadline)) || break
                            sleep 1
                          done
                          answer=${answer##*$'\r\n\r\n'}
                          echo "Warren $outcome $broker: ${answer:-no answer}" >>/proc/1/fd/1

                          rabbitmq-upgrade await_online_quorum_plus_one -t 604800 &&
                            rabbitmq-upgrade await_online_synchronized_mirror -t 604800 || true &&
                            rabbitmq-upgrade drain -t 604800
                volumeMounts:
                  - { name: warren, mountPath: /etc/warren, readOnly: true }
            volumes:
              # Optional, so that a broker starts whatever becomes of Warren.
              - name: warren
                projected:
                  defaultMode: 288 # 0440
                  sources:
                    - secret: { name: warren-admin, optional: true, items: [{ key: token, path: token }] }
                    - secret: { name: warren-tls, optional: true, items: [{ key: ca.crt, path: ca.crt }] }
