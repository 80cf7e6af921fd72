#!/bin/sh
# Succeeds while this master may hold the VIP: its API server is ready, and it has not been removed.
# Removal is read each time the server becomes ready, which it must after any power cut or partition.
PKI=/etc/kubernetes/pki
VERIFIED=/run/kprov-vip.verified

request() {
    path=$1
    shift
    curl --silent --max-time 3 --noproxy 127.0.0.1 --cacert $PKI/ca.crt "$@" "https://127.0.0.1:6443$path"
}

if ! request /readyz --fail --output /dev/null; then
    rm -f $VERIFIED
    exit 1
fi
[ ! -e $VERIFIED ] || exit 0
record=$(request '/api/v1/namespaces/kube-system/configmaps/kprov-removed?pretty=false' --write-out ' %{http_code}' \
    --cert $PKI/apiserver-kubelet-client.crt --key $PKI/apiserver-kubelet-client.key)
case $record in
# A removed node's value is the id of a run, which starts with a date.
*'"{{ node.name }}":"'[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]-*' 200') exit 1 ;;
# Until a node is removed, neither the record nor the right to read it exists.
*' 200' | *' 403' | *' 404') : >$VERIFIED ;;
*) exit 1 ;;
esac
