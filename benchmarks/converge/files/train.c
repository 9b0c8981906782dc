// Stands in for a floDl training binary: it links to libtorch, joins the launcher and waits for a run.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <torch/answer.h>
#include <unistd.h>

int main(void) {
  if (getenv("FLODL_INTERNAL_MODEL_SIG_PROBE")) return printf("flodl-model-sig: %064d\n", 7) < 0;
  const char *hex = getenv("FLODL_INTERNAL_AGENT_JSON"), *key = "\"controller_port\":";
  char *json = calloc(strlen(hex) / 2 + 1, 1), verdict;
  for (size_t at = 0; hex[2 * at]; at++) sscanf(hex + 2 * at, "%2hhx", json + at);
  struct sockaddr_in tunnel = {AF_INET, htons(atoi(strstr(json, key) + strlen(key))), {htonl(INADDR_LOOPBACK)}};
  const int link = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(link, (struct sockaddr *)&tunnel, sizeof tunnel)) return 1;
  dprintf(link, "JOIN %s %d\n", hex, torch_answer());
  return read(link, &verdict, 1) != 1;
}
