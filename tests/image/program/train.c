// Stands in for a floDl training binary. It reports the libtorch that it was built for, and its data.
#include <torch/answer.h>

#include "agent.h"

int main(void) {
  char data[16] = "", result[64];
  fscanf(fopen("/flodl/data/a", "r"), "%15s", data);
  snprintf(result, sizeof result, "%d:%s:%s", torch_answer(), FEATURE, data);
  return run_agent(result);
}
