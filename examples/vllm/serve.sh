# Serves one model with vLLM across all hosts: tensor parallel within a host, pipeline parallel between them.
# The arguments are those of `vllm serve`, the model first. docs/launcher.md deploys it.
set -eu

export VLLM_HOST_IP="$NODE_ADDR"
if [ "$NODE_RANK" != 0 ]; then
    set -- "$@" --headless # only the first host answers requests
fi

exec vllm serve "$@" \
    --tensor-parallel-size "$NPROC_PER_NODE" --pipeline-parallel-size "$NNODES" \
    --nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"
