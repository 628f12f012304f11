// Greets whoever asks, on port 8000.
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
  const char *answer = "HTTP/1.0 200 OK\r\n\r\nHello from C\n";
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(8000)};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) {
    perror("cannot listen");
    return 1;
  }
  puts("listening");
  fflush(stdout);
  for (;;) {
    char request[4096];
    int caller = accept(listener, NULL, NULL);
    if (recv(caller, request, sizeof request, 0) > 0) send(caller, answer, strlen(answer), MSG_NOSIGNAL);
    close(caller);
  }
}
