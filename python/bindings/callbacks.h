// Lets a replica call the methods of Python objects, from within a call that has released the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "python/bindings/arrays.h"
#include "thresher/handover.h"
#include "thresher/model.h"
#include "thresher/notes.h"
#include "thresher/site.h"

namespace thresher::python {

// Construct and destroy it with the GIL held.
class Callbacks {
 public:
  // Each is None, or has the methods of thresher._handover.Handover, thresher._replica.Notes or
  // thresher._model.Untrained, or is a function as in SiteOptions.
  Callbacks(nanobind::object handover, nanobind::object notes, nanobind::object untrained,
            nanobind::object gather)
      : handover_(std::move(handover)),
        notes_(std::move(notes)),
        untrained_(std::move(untrained)),
        gather_(std::move(gather)) {}

  // This outlives what these four bind.
  Notes BindNotes() {
    if (notes_.is_none()) return {};
    using Values = nanobind::ndarray<const float, nanobind::c_contig, nanobind::device::cpu>;
    return {.write =
                [this](uint64_t exchange) {
                  return Calling([&]() -> absl::StatusOr<std::optional<Note>> {
                    const nanobind::object note = notes_.attr("write")(exchange);
                    if (note.is_none()) return std::nullopt;
                    const auto values = nanobind::cast<Values>(note[1]);
                    return Note{nanobind::cast<uint32_t>(note[0]),
                                {values.data(), values.data() + values.size()},
                                TextOf(note[2])};
                  });
                },
            .read =
                [this](const Note& note) {
                  return Calling([&] {
                    notes_.attr("read")(note.topic, ToNumPy(std::vector(note.values)),
                                        BytesOf(note.data));
                    return absl::OkStatus();
                  });
                },
            .hash_batches =
                [this] {
                  return Calling([&]() -> absl::StatusOr<uint64_t> {
                    return nanobind::cast<uint64_t>(notes_.attr("hash_batches")());
                  });
                }};
  }

  Handover BindHandover() {
    if (handover_.is_none()) return {};
    using Text = absl::StatusOr<std::string>;
    return {.save =
                [this](Handover::Part part, absl::string_view note) {
                  return Calling([&]() -> Text {
                    return TextOf(handover_.attr("save")(part, BytesOf(note)));
                  });
                },
            .load =
                [this](Handover::Part part, absl::string_view bytes) {
                  return Calling([&] {
                    handover_.attr("load")(part, BytesOf(bytes));
                    return absl::OkStatus();
                  });
                },
            .describe = nullptr};
  }

  void BindUntrained(Model& model) {
    if (untrained_.is_none()) return;
    model.fingerprints = [this] {
      return Calling([&]() -> absl::StatusOr<std::vector<uint64_t>> {
        return nanobind::cast<std::vector<uint64_t>>(untrained_.attr("fingerprints")());
      });
    };
    model.read = [this](uint64_t tensor) {
      return Calling([&]() -> absl::StatusOr<std::string> {
        using Bytes = nanobind::ndarray<const uint8_t, nanobind::c_contig, nanobind::device::cpu>;
        const auto bytes = nanobind::cast<Bytes>(untrained_.attr("read")(tensor));
        return std::string(bytes.data(), bytes.data() + bytes.size());
      });
    };
    model.write = [this](uint64_t tensor, absl::string_view bytes) {
      return Calling([&] {
        untrained_.attr("write")(tensor, Lend(bytes.data(), bytes.size()));
        return absl::OkStatus();
      });
    };
  }

  decltype(SiteOptions::gather) BindGather() {
    if (gather_.is_none()) return nullptr;
    return [this](const std::string& own) {
      return Calling([&]() -> absl::StatusOr<std::vector<std::string>> {
        std::vector<std::string> all;
        for (const nanobind::handle each : gather_(BytesOf(own))) {
          all.push_back(TextOf(nanobind::borrow(each)));
        }
        return all;
      });
    };
  }

  // With the GIL, after each call of the replica: if that has failed, raises what a method raised.
  void Rethrow(const absl::Status& status) {
    std::optional<nanobind::python_error> raised;
    if (raised_) raised.emplace(*std::move(raised_));
    raised_.reset();
    if (raised && !status.ok()) throw nanobind::python_error(*std::move(raised));
  }

  // A NumPy array of those bytes, which the callee may only read, and only during its call.
  static nanobind::object Lend(const void* data, size_t size) {
    static uint8_t none = 0;  // NumPy takes no null pointer.
    using Bytes = nanobind::ndarray<nanobind::numpy, uint8_t>;
    return Bytes(size > 0 ? const_cast<void*>(data) : &none, {size})
        .cast(nanobind::rv_policy::reference);
  }

  // Runs `call` with the GIL, and keeps what it raises for Rethrow.
  template <typename Call>
  auto Calling(Call call) -> decltype(call()) {
    const nanobind::gil_scoped_acquire gil;
    try {
      return call();
    } catch (nanobind::python_error& error) {
      const std::string text = nanobind::repr(error.value()).c_str();
      const bool ordinary = error.matches(PyExc_Exception);
      raised_.reset();
      raised_.emplace(std::move(error));
      return ordinary ? absl::UnknownError(text) : absl::CancelledError(text);
    }
  }

 private:
  static nanobind::bytes BytesOf(absl::string_view text) {
    return nanobind::bytes(text.data(), text.size());
  }
  static std::string TextOf(const nanobind::object& object) {
    const auto bytes = nanobind::cast<nanobind::bytes>(object);
    return {bytes.c_str(), bytes.size()};
  }

  nanobind::object handover_;
  nanobind::object notes_;
  nanobind::object untrained_;
  nanobind::object gather_;
  std::optional<nanobind::python_error> raised_;
};

}  // namespace thresher::python
