#include "hub/hub.h"

#include <optional>

#include "absl/time/clock.h"
#include "common/status.h"
#include "hub/chronicle.h"
#include "hub/keeper/keeper.h"
#include "hub/page_files.h"
#include "server/io/hooks.h"
#include "server/io/http.h"

namespace thresher {

// Each may use those before it.
struct Hub::Parts {
  std::unique_ptr<Keeper> keeper;
  std::optional<Chronicle> chronicle;
  std::optional<Server> server;
  std::unique_ptr<HttpServer> page;
};

absl::StatusOr<std::unique_ptr<Hub>> Hub::Open(const KeepOptions& options, bool has_page) {
  auto parts = std::make_unique<Parts>();
  if (!options.directory.empty()) {
    THRESHER_ASSIGN_OR_RETURN(parts->keeper,
                              Keeper::Open(options.directory, options.limit_bytes, Log(nullptr)));
    if (has_page) parts->chronicle.emplace(options.directory, Log(nullptr));
  }
  return std::unique_ptr<Hub>(new Hub(std::move(parts)));
}

Hub::Hub(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Hub::~Hub() {
  parts_->server.reset();
  SaveHistory();
}

absl::Status Hub::Start(const ServerOptions& options) {
  ServerHooks hooks;
  hooks.archive = parts_->keeper.get();
  if (Chronicle* const chronicle = parts_->chronicle ? &*parts_->chronicle : nullptr) {
    hooks.on_status = [chronicle](const wire::ShardStatus& status) {
      chronicle->NoteStatus(status, absl::Now());
    };
    hooks.on_member = [chronicle](const JobId& job, uint32_t member, wire::Drop why) {
      chronicle->NoteMember(job.name, member, why, absl::Now());
    };
  }
  THRESHER_ASSIGN_OR_RETURN(parts_->server, Server::Start(options, hooks));
  return parts_->keeper ? parts_->keeper->Start(server().address(), options.key) : absl::OkStatus();
}

const Server& Hub::server() const { return parts_->server.value(); }

absl::StatusOr<std::string> Hub::ServePage(const std::string& listen) {
  absl::StatusOr<Address> address = Address::Parse(listen);
  if (address.ok()) address = address->Resolve();
  THRESHER_RETURN_IF_ERROR(WithContext(address.status(), "page_listen"));
  const auto file = [](const char* text, const char* type) {
    return HttpServer::Page{[text] { return text; }, absl::StrCat(type, "; charset=utf-8"),
                            /*checks_host=*/true};
  };
  const auto jobs = [this] { return parts_->chronicle.value().Render(absl::Now()); };
  THRESHER_ASSIGN_OR_RETURN(
      parts_->page,
      HttpServer::Start("the page", *address,
                        {{"/", file(kPageHtml, "text/html")},
                         {"/page.js", file(kPageScript, "text/javascript")},
                         {"/page.css", file(kPageStyle, "text/css")},
                         {"/jobs.json", {jobs, "application/json", /*checks_host=*/true}}}));
  address->port = parts_->page->port();
  return address->ToString();
}

void Hub::SaveHistory() {
  if (parts_->chronicle) parts_->chronicle->Save();
}

}  // namespace thresher
