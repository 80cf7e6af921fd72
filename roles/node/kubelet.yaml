apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: { enabled: false }
  webhook: { enabled: true }
  x509: { clientCAFile: /etc/kubernetes/pki/ca.crt }
authorization: { mode: Webhook }
readOnlyPort: 0
tlsCertFile: /etc/kubernetes/pki/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/pki/kubelet.key
tlsCipherSuites: {{ cluster.ciphers }}
podPidsLimit: 16384
cgroupDriver: systemd
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: /etc/kubernetes/manifests
clusterDNS: [{{ cluster.dns_service }}]
clusterDomain: {{ cluster.dns_domain }}
resolvConf: {{ node.resolver.file }}
maxPods: {{ cluster.max_pods }}
{% if node.needs_cpu_reservation %}
kubeReserved: { cpu: 100m }
{% endif %}
