//! Clients for the Kubernetes API, etcd, Helm and Kustomize, and the HTTP client that tunnels requests over SSH.

pub mod apply;
pub mod etcd;
pub mod helm;
pub mod https;
pub mod kubernetes;
pub mod kustomize;
