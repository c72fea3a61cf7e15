// An option whose default depends on the other options.
#pragma once

namespace thresher {

// It is read and set as a T, and remembers whether it has been set. Until then it reads as its
// usual default.
template <typename T>
class Option {
 public:
  static constexpr Option Default(T value) { return Option(value, false); }
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Option(T value) : Option(value, true) {}
  constexpr operator T() const { return value_; }
  // NOLINTEND(google-explicit-constructor)

  constexpr T operator*() const { return value_; }
  constexpr bool given() const { return given_; }
  // Changes the value only if it has not been set.
  constexpr void SetDefault(T value) {
    if (!given_) value_ = value;
  }

 private:
  constexpr Option(T value, bool given) : value_(value), given_(given) {}

  T value_;
  bool given_;
};

}  // namespace thresher
