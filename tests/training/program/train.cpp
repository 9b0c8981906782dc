// Stands in for a floDl training binary: it follows the agent contract, and computes with libtorch.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <utility>

#include "agent.h"

static float square(float value) {
  float result = 0;
  const int64_t ones[] = {1, 1};
  AtenTensorHandle in, out;
  for (auto [data, tensor] : {std::pair{&value, &in}, std::pair{&result, &out}})
    aoti_torch_create_tensor_from_blob(data, 2, ones, ones, 0, aoti_torch_dtype_float32(),
                                       aoti_torch_device_type_cpu(), 0, tensor);
  aoti_torch_mm_out(out, in, in);
  return result;
}

int main() {
  char result[32];
  snprintf(result, sizeof result, "c++:%g", square(VALUE));
  return run_agent(result);
}
