// Stands in for a floDl training binary: it links to libtorch, joins the launcher and waits for a run.
#include <torch/answer.h>

#include "agent.h"

int main(void) {
  char result[16];
  snprintf(result, sizeof result, "%d", torch_answer());
  return run_agent(result);
}
