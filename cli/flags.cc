#include "cli/flags.h"

#include <CLI/CLI.hpp>

#include <cstdlib>
#include <iostream>
#include <map>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "cli/commands.h"
#include "common/job/limits.h"
#include "common/process.h"
#include "common/status.h"
#include "common/text.h"
#include "thresher/version.h"

namespace thresher::cli {
namespace {

constexpr int kUsageError = 2;
constexpr const char* kWireTypes = "bf16, fp32, int8, int4 or int2";

void AddLimit(CLI::App& command, KeepOptions& keep) {
  command
      .add_option(
          "--keep-bytes", keep.limit_bytes,
          "The most that the keeper puts on the disk, such as 100GiB; 0 is half of the disk")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
}

void AddFlags(CLI::App& command, UpSettings& settings) {
  command.add_option("--dir", settings.keep.directory, "For the hub's keys and its jobs")
      ->required();
  command.add_option("--listen", settings.listen,
                     "host:port for workers; as last time, or at first 0.0.0.0:7470");
  command.add_option("--advertise", settings.advertise,
                     "The host, or host:port, at which workers reach this machine; as last time, "
                     "or at first its own address");
  command.add_option(
      "--page-listen", settings.page_listen,
      "host:port for the page, which has no password; 127.0.0.1:7471, or a free port");
  command.add_option("--metrics-listen", settings.metrics_listen,
                     "host:port for /metrics and /healthz; none if empty");
  AddLimit(command, settings.keep);
  command.add_flag("--json", settings.json, "Print the URLs and the addresses as one line of JSON");
}

void AddFlags(CLI::App& command, ServeSettings& settings) {
  command.add_option("--listen", settings.server.listen, "host:port for workers; port 0 picks one");
  command.add_option("--metrics-listen", settings.server.metrics_listen,
                     "host:port for /metrics and /healthz; none if empty");
  command.add_option("--key", settings.server.key, "The file of this shard's secret key");
  command.add_option("--allowed-keys", settings.server.allowed_keys,
                     "The file of the clients' public keys; changes take effect as it runs");
  command.add_option("--max-jobs", settings.server.max_jobs, "Jobs at a time");
  command
      .add_option("--max-buffered-bytes", settings.server.max_buffered_bytes,
                  "For all jobs' messages, such as 4GiB; 0 is half of the memory")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  command.add_option("--keep", settings.keep.directory,
                     "A directory in which to keep elastic jobs; for one shard of a set");
  AddLimit(command, settings.keep);
  command.add_flag("--insecure", settings.server.insecure,
                   "Allow unencrypted traffic on an address other than loopback");
  command.add_flag("--json", settings.json, "Print the bound addresses as one line of JSON");
}

void AddFlags(CLI::App& command, Access& access) {
  // A shell makes several arguments of a range.
  command
      .add_option("--servers", access.servers, "Running shards, as a:1,b:2 or shard-{0..3}:7470")
      ->allow_extra_args()
      ->join();
  command.add_option("--key", access.key, "The file of this client's secret key");
  command.add_option("--server-keys", access.server_keys,
                     "The file of the shards' public key, or of one for each");
  command
      .add_option("--url",
                  "In place of those three: what `thresher up` prints. Prefer THRESHER_URL, since "
                  "other users can see a command line")
      ->type_name("TEXT");
}

// A flag wins over a variable. A URL stands for the servers and the keys together, so it is never
// mixed with them.
absl::Status TakeUrl(const CLI::App& command, std::span<const char* const> argv, Access& access) {
  const auto is_flag = [&](absl::string_view name) {
    return std::ranges::any_of(
        argv, [&](absl::string_view word) { return word.substr(0, word.find('=')) == name; });
  };
  const auto url = command["--url"]->as<std::string>();
  if (url.empty() || (is_flag("--servers") && !is_flag("--url"))) return absl::OkStatus();
  const auto given = [&](const char* name, const std::string& value) {
    return (is_flag("--url") ? is_flag(name) : command.count(name) > 0) ? value : "";
  };
  THRESHER_ASSIGN_OR_RETURN(
      access, ResolveAccess(url, {given("--servers", access.servers), given("--key", access.key),
                                  given("--server-keys", access.server_keys)}));
  return absl::OkStatus();
}

void AddFlags(CLI::App& command, UrlSettings& settings) { AddFlags(command, settings.access); }

void AddFlags(CLI::App& command, PullSettings& settings) {
  command.add_option("job,--job", settings.job, "The job's name")->required();
  command.add_option("--out", settings.out, "The file to write, such as model.safetensors")
      ->required();
  command.add_option("--run", settings.run, "Needed only if the job has several");
  AddFlags(command, settings.access);
  command.add_option("--timeout", settings.timeout_seconds, "Seconds to wait while nothing comes")
      ->check(CLI::Range(0.001, 86400.0));
  command.add_flag("--json", settings.json, "Print the step as one line of JSON");
}

void AddFlags(CLI::App& command, CheckSettings& settings) {
  AddFlags(command, settings.access);
  command.add_option("--timeout", settings.timeout_seconds, "Seconds to wait for an answer")
      ->check(CLI::Range(0.001, 3600.0));
  command.add_flag("--json", settings.json, "Print each shard as one line of JSON");
}

void AddFlags(CLI::App& command, StatusSettings& settings) {
  AddFlags(command, settings.check);
  command.add_flag("--watch", settings.watch, "Keep showing each job's density, traffic and loads");
  command
      .add_option("--interval", settings.interval_seconds, "Seconds between the views of --watch")
      ->check(CLI::Range(0.05, 3600.0));
}

void AddFlags(CLI::App& command, ForgetSettings& settings) {
  command.add_option("job,--job", settings.job, "The finished job's name")->required();
  command.add_flag("--unfinished", settings.unfinished,
                   "Also delete a kept job that has not finished, if it has no workers");
  AddFlags(command, settings.access);
  command.add_option("--timeout", settings.timeout_seconds, "Seconds to wait for an answer")
      ->check(CLI::Range(0.001, 3600.0));
}

void AddFlags(CLI::App& command, KeygenSettings& settings) {
  command.add_option("name,--name", settings.name,
                     "Writes NAME.key, which is secret, and NAME.pub");
  command.add_flag("--json", settings.json, "Print the paths and the public key as JSON");
}

void AddFlags(CLI::App& command, BenchSettings& settings) {
  AddFlags(command, settings.access);
  command.add_option("--shards", settings.shards, "Shards to start if there is no --servers")
      ->check(CLI::Range(1, int{kMaxShards}));
  command.add_option("--workers", settings.workers, "Workers, each a thread with its own sockets")
      ->check(CLI::Range(1, int{kMaxWorkers}));
  command.add_option("--sizes", settings.sizes, "Vector lengths, in values")
      ->delimiter(',')
      ->check(CLI::Range(uint64_t{1}, kMaxVectorSize));
  command.add_option("--densities", settings.densities, "Fractions sent")->delimiter(',');
  command.add_option("--method", settings.method,
                     "trim, exdyna, micro, deft, importance, spardl, topk, threshold or dense");
  command.add_option("--method-options", settings.method_options, "As teams=2,variant=rsag")
      ->delimiter(',');
  command.add_option("--topology", settings.topology, "servers or mesh");
  command.add_option("--wire", settings.wire, kWireTypes);
  command.add_option("--grain", settings.grain, "Neighbouring values selected together");
  command.add_option("--steps", settings.steps, "Steps measured")->check(CLI::Range(1, 1'000'000));
  command.add_option("--warmup", settings.warmup, "Steps before those")
      ->check(CLI::Range(0, 1'000'000));
  command.add_option("--threads", settings.threads, "Threads in each worker");
  command.add_option("--timeout", settings.timeout_seconds, "Seconds that a step may take");
  command.add_flag("--json", settings.json, "Print each row as one line of JSON");
}

void AddFlags(CLI::App& command, PlanSettings& settings) {
  command
      .add_option("--parameters", settings.parameters, "The model's size, as 7B, 124M or 25.6e6")
      ->transform(CLI::AsNumberWithUnit(
          std::map<std::string, double>{{"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"t", 1e12}}))
      ->required();
  command.add_option("--compute-ms", settings.compute_ms, "A step's time on one worker alone");
  CLI::Option* const workers =
      command.add_option("--workers", settings.workers, "Ranks, or nodes if each is one worker")
          ->check(CLI::Range(1, int{kMaxWorkers}));
  command
      .add_option("--speeds", settings.speeds,
                  "Of replicas at their own pace, as 1,0.5,0.25; a speed of 1 takes --compute-ms")
      ->delimiter(',')
      ->check(CLI::Range(1e-6, 1e6))
      ->excludes(workers);
  command.add_option("--megabits", settings.megabits, "A worker's link, in Mbit/s each way");
  command.add_option("--round-trip-ms", settings.round_trip_ms, "Between two hosts");
  CLI::Option* const compression = command.add_option(
      "--compression", settings.compression, "Times fewer bytes; picks density, grain and wire");
  command.add_option("--density", settings.density, "The fraction sent")->excludes(compression);
  command.add_option("--grain", settings.grain, "Neighbouring values selected together")
      ->excludes(compression);
  command.add_option("--wire", settings.wire, kWireTypes)->excludes(compression);
  command.add_option("--send", settings.send, "gradients, or updates as a replica does");
  command.add_option("--every", settings.every, "For updates: the steps between exchanges");
  command.add_option("--delay", settings.delay, "For updates: the steps that hide an exchange");
  command.add_option("--shards", settings.shards, "On hosts of their own; 0 embeds them")
      ->check(CLI::Range(0, int{kMaxShards}));
  command.add_option("--shard-megabits", settings.shard_megabits,
                     "The link of such a shard, if it is not like a worker's");
  command.add_option("--memory-gbps", settings.memory_gbps,
                     "GB/s at which a worker reads and writes its gradient; one core's by default");
  command.add_flag("--json", settings.json, "Print one line of JSON");
}

struct Invocation {
  std::span<const char* const> argv;
  absl::Status status = {};
};

template <typename Settings>
void AddCommand(CLI::App& app, const char* name, const char* summary,
                absl::Status (*run)(const Settings&), Invocation& call) {
  const auto settings = std::make_shared<Settings>();
  CLI::App& command = *app.add_subcommand(name, summary);
  command.callback([&, settings, run] {
    if constexpr (requires { settings->access; }) {
      call.status = TakeUrl(command, call.argv, settings->access);
    } else if constexpr (requires { settings->check; }) {
      call.status = TakeUrl(command, call.argv, settings->check.access);
    }
    if (call.status.ok()) call.status = run(*settings);
  });
  command.option_defaults()->always_capture_default();
  AddFlags(command, *settings);
  for (CLI::Option* flag : command.get_options()) {
    if (flag == command.get_help_ptr()) continue;
    flag->envname("THRESHER_" +
                  absl::AsciiStrToUpper(absl::StrReplaceAll(flag->get_lnames()[0], {{"-", "_"}})));
  }
}

int Run(std::span<const char* const> argv) {
  CLI::App app("Sparse gradient aggregation", "thresher");
  app.set_version_flag("--version", std::string("thresher ") + kVersion);
  app.require_subcommand(1);
  Invocation call = {argv};
  AddCommand(app, "up", "Run a hub: a shard with keys, a keeper and a page", Up, call);
  AddCommand(app, "pull", "Write a job's model as a safetensors file", Pull, call);
  AddCommand(app, "serve", "Run a shard", Serve, call);
  AddCommand(app, "doctor", "Check the way to each shard, and say what to fix", Doctor, call);
  AddCommand(app, "status", "List the jobs, and whom each is waiting for", ShowStatus, call);
  AddCommand(app, "forget",
             "Let the name of a finished job be used again, and delete its kept model", Forget,
             call);
  AddCommand(app, "keygen", "Make a pair of keys for a shard or a client", Keygen, call);
  AddCommand(app, "url", "Print the URL for some shards and keys", PrintUrl, call);
  AddCommand(app, "bench", "Time and check exchanges between real workers and shards", Bench, call);
  AddCommand(app, "plan", "Forecast a job's step time, speed-up and shards", Forecast, call);
  try {
    app.parse(static_cast<int>(argv.size()), argv.data());
  } catch (const CLI::ParseError& error) {
    std::ostringstream complaint;  // It repeats arguments.
    const int code = app.exit(error, std::cout, complaint);
    std::cerr << WithoutUrlKeys(complaint.str());
    return code == 0 ? EXIT_SUCCESS : kUsageError;
  }
  const absl::Status& status = call.status;
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "thresher: " << WithoutUrlKeys(status.message()) << '\n';
  return absl::IsInvalidArgument(status) ? kUsageError : EXIT_FAILURE;
}

}  // namespace

int Main(std::span<const char* const> argv) {
  RaiseOpenFileLimit();
  try {
    return Run(argv);
  } catch (const std::exception& error) {
    std::cerr << "thresher: " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace thresher::cli
