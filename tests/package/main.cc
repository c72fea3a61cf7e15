#include <thresher/client.h>
#include <thresher/server.h>

#include <iostream>

#if defined(ZMQ_VERSION) || defined(GOOGLE_PROTOBUF_VERSION) || defined(CUDART_VERSION)
#error "a public header shows a private dependency"
#endif

int main() {
  thresher::ServerOptions listen;
  listen.listen = "127.0.0.1:0";
  const thresher::Server shard = thresher::Server::Start(listen).value();

  thresher::ClientOptions options;
  options.servers = {shard.address()};
  options.density = 0.25;
  thresher::Client client = thresher::Client::Create(options, {{"w", 3}, {"b", 1}}).value();

  std::vector<float> gradient = {1, -4, 2, 3};
  const thresher::StepStats stats = client.AllReduce(thresher::Buffer::Of(gradient)).value();
  std::cout << stats.selected << " sent: " << gradient[1] << '\n';  // 1 sent: -4
}
