// Stands in for a floDl training binary: it follows the agent contract, and computes with libtorch.
#include <arpa/inet.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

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
  if (getenv("FLODL_INTERNAL_MODEL_SIG_PROBE")) return printf("flodl-model-sig: %064d\n", 7) < 0;
  const std::string hex = getenv("FLODL_INTERNAL_AGENT_JSON"), key = "\"controller_port\":";
  std::string json;
  for (size_t at = 0; at < hex.size(); at += 2) json += char(std::stoi(hex.substr(at, 2), nullptr, 16));
  sockaddr_in tunnel{AF_INET, htons(atoi(&json[json.find(key) + key.size()])), {htonl(INADDR_LOOPBACK)}};
  const int link = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(link, reinterpret_cast<sockaddr*>(&tunnel), sizeof tunnel)) return 1;
  dprintf(link, "JOIN %s c++:%g\n", hex.c_str(), square(VALUE));
  char verdict = 0;
  return read(link, &verdict, 1) != 1 || verdict != 'D';
}
