// Stands in for the agent inside a floDl 0.8 binary, with its lines and exit codes. ../launcher.py is the other end.
// A host has one rank, which runs the script /srv/rank. /srv/model may hold a number for another model.
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SAY(...) (fprintf(stderr, "cluster agent: " __VA_ARGS__), fputc('\n', stderr))
#define FAIL(...) (SAY(__VA_ARGS__), 1)

static void field(const char *json, const char *key, char value[256]) {
  const char *found = strstr(json, key);
  if (found) sscanf(found + strlen(key) + strspn(found + strlen(key), " \""), "%255[^\",}]", value);
}

static int dial(const char *address, const char *port) {
  struct addrinfo wanted, *found;
  memset(&wanted, 0, sizeof wanted);
  wanted.ai_family = AF_INET, wanted.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(address, port, &wanted, &found)) return -1;
  for (int attempt = 0; attempt < 60; attempt++, usleep(500000)) {
    const int link = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!connect(link, found->ai_addr, found->ai_addrlen)) return link;
    close(link);
  }
  return -1;
}

static int hear(int link, char line[512]) {
  for (int at = 0; at < 511 && read(link, line + at, 1) == 1; at++)
    if (line[at] == '\n') return line[at] = 0, 1;
  return 0;
}

static int train(int link, const char *host, int rank) {
  int output[2], status;
  char line[512];
  if (pipe(output)) return 1;
  const pid_t child = fork();
  if (!child) _exit((dup2(output[1], 1), dup2(output[1], 2), execl("/bin/sh", "sh", "/srv/rank", (char *)0)));
  close(output[1]);
  struct pollfd ends[] = {{output[0], POLLIN, 0}, {link, POLLIN, 0}};
  while (poll(ends, 2, -1) > 0 && !ends[1].revents && hear(output[0], line))
    fprintf(stderr, "[%s:0:r%d] %s\n", host, rank, line);
  if (ends[1].revents) kill(child, SIGKILL);
  waitpid(child, &status, 0);
  if (WIFSIGNALED(status)) SAY("rank %d of %s exited with signal: %d (SIGKILL)", rank, host, WTERMSIG(status));
  else if (status) SAY("rank %d of %s exited with exit status: %d", rank, host, WEXITSTATUS(status));
  if (ends[1].revents) return FAIL("host \"%s\" torn down: controller closed the join connection", host);
  if (status) SAY("host \"%s\" finished DEGRADED - 1 rank child(ren) exited non-zero", host);
  else SAY("host \"%s\" finished cleanly", host);
  return 0;
}

// Returns the exit code. `result` is one word for the tests: what this binary has computed.
int run_agent(const char *result) {
  if (getenv("FLODL_INTERNAL_MODEL_SIG_PROBE")) {
    int model = 7;
    FILE *other = fopen("/srv/model", "r");
    if (other && fscanf(other, "%d", &model) != 1) return 1;
    return printf("flodl-model-sig: %064d\n", model) < 0;
  }
  const char *hex = getenv("FLODL_INTERNAL_AGENT_JSON");
  char *json = (char *)calloc(strlen(hex) / 2 + 1, 1), line[512];
  char host[256] = "", address[256] = "127.0.0.1", port[256] = "";
  for (size_t at = 0; hex[2 * at]; at++) sscanf(hex + 2 * at, "%2hhx", (unsigned char *)json + at);
  field(json, "\"host\":", host);
  field(json, "\"controller_host\":", address);
  field(json, "\"controller_port\":", port);
  signal(SIGPIPE, SIG_IGN);
  SAY("host \"%s\" dialing controller %s:%s with 1 rank(s)", host, address, port);
  const int link = dial(address, port);
  if (link < 0) return FAIL("cannot connect to %s:%s", address, port);
  dprintf(link, "JOIN %s %s\n", hex, result);
  if (!hear(link, line))
    return FAIL("controller closed the connection before replying - this usually means a session-salt mismatch");
  if (!strncmp(line, "REJECT ", 7)) return FAIL("join REJECTED by the controller: %s", line + 7);
  const int rank = atoi(line + 7);
  SAY("joined as rank(s) [%d]; waiting for world formation", rank);
  if (!hear(link, line)) return FAIL("controller closed the connection while waiting for world formation");
  return train(link, host, rank);
}
