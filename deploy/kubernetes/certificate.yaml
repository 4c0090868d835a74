# cert-manager renews the files, and Warren takes them up with no restart.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: warren
spec:
  secretName: warren-tls
  # Add the names that other namespaces use, such as warren.NAMESPACE.svc.
  dnsNames: [warren, warren-admin, localhost]
  usages: [digital signature, server auth]
  privateKey: { algorithm: ECDSA, rotationPolicy: Always }
  issuerRef: { kind: Issuer, name: warren-ca }
---
# The rest makes a private CA. If you have an issuer, name it above and leave these out.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: warren-ca
spec:
  ca: { secretName: warren-ca }
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: warren-ca
spec:
  secretName: warren-ca
  isCA: true
  commonName: warren-ca
  duration: 87600h
  privateKey: { algorithm: ECDSA, rotationPolicy: Never }
  issuerRef: { kind: Issuer, name: warren-self-signed }
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: warren-self-signed
spec:
  selfSigned: {}
