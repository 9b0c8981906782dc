// Stands in for a floDl training binary. It reports the libtorch that it was built for, and its data.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <torch/answer.h>
#include <unistd.h>

int main(void) {
  const char *hex = getenv("FLODL_INTERNAL_AGENT_JSON"), *key = "\"controller_port\":";
  char json[2048] = "", data[16] = "";
  for (size_t at = 0; hex[2 * at]; at++) sscanf(hex + 2 * at, "%2hhx", &json[at]);
  struct sockaddr_in tunnel = {AF_INET, htons(atoi(strstr(json, key) + strlen(key))), {htonl(INADDR_LOOPBACK)}};
  int link = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(link, (struct sockaddr *)&tunnel, sizeof tunnel)) return 1;
  fscanf(fopen("/flodl/data/a", "r"), "%15s", data);
  dprintf(link, "JOIN %s %d:%s:%s\n", hex, torch_answer(), FEATURE, data);
  return read(link, data, 1) != 1;
}
