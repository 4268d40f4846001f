// The losses of SdcaOptimizerV2. y is the label, z a prediction, a the dual, and q the curvature
// that the regulariser adds along this example.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernel.h"

namespace ge {

class Loss {
 public:
  explicit Loss(const std::string& name) {
    const std::string names[] = {"logistic_loss", "hinge_loss", "smooth_hinge_loss", "squared_loss",
                                 "poisson_loss"};
    const auto found = std::find(std::begin(names), std::end(names), name);
    require(found != std::end(names), "unknown loss");
    kind_ = Kind(found - names);
  }

  double label(float given) const {
    if (kind_ == kSquared) return given;
    if (kind_ == kPoisson) return require(given >= 0, "a Poisson label cannot be negative"), given;
    require(given == 0 || given == 1, "a label of this loss must be 0 or 1");
    return 2 * given - 1;
  }

  double smoothness() const { return kind_ == kLogistic ? 4 : kind_ == kHinge ? 0 : 1; }

  double primal(double y, double z) const {
    const double margin = y * z;
    switch (kind_) {
      case kLogistic:
        return std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
      case kHinge:
        return std::max(1 - margin, 0.0);
      case kSmoothHinge:
        return margin >= 1 ? 0 : margin <= 0 ? 0.5 - margin : (1 - margin) * (1 - margin) / 2;
      case kSquared:
        return (z - y) * (z - y) / 2;
      default:
        return std::exp(z) - margin;
    }
  }

  double slope(double y, double z) const {
    const double margin = y * z;
    switch (kind_) {
      case kLogistic:
        return -y / (1 + std::exp(margin));
      case kHinge:
        return margin < 1 ? -y : 0;
      case kSmoothHinge:
        return margin >= 1 ? 0 : margin <= 0 ? -y : z - y;
      case kSquared:
        return z - y;
      default:
        return std::exp(z) - y;
    }
  }

  bool is_feasible(double y, double a) const {
    if (kind_ == kHinge || kind_ == kSmoothHinge) return !(y * a < 0 || y * a > 1);
    return kind_ != kPoisson || !(y < a);
  }

  double dual(double y, double a) const {
    switch (kind_) {
      case kLogistic:
        return x_log_x(y * a) + x_log_x(1 - y * a);
      case kHinge:
        return -y * a;
      case kSmoothHinge:
        return a * a / 2 - y * a;
      case kSquared:
        return a * (a / 2 - y);
      default:
        return x_log_x(y - a) - (y - a);
    }
  }

  double next_dual(double y, double a, double z, double q) const {
    switch (kind_) {
      case kLogistic:
        return logistic_dual(y, a, z, q);
      case kHinge:
        return clip(y, z == y ? a : a + (y - z) / q);
      case kSmoothHinge:
        return clip(y, a + (y - z - a) / (1 + q));
      case kSquared:
        return a + (y - a - z) / (1 + q);
      default:
        return poisson_dual(y, a, z, q);
    }
  }

 private:
  enum Kind { kLogistic, kHinge, kSmoothHinge, kSquared, kPoisson };

  // The op is defined by ten Newton steps. Each squares the error, so after one this small the
  // rest change nothing.
  static constexpr int kSteps = 10;
  static constexpr double kSettled = 1e-7;

  static double x_log_x(double x) { return x > 0 ? x * std::log(x) : 0; }
  static double clip(double y, double a) { return y * a < 0 ? 0 : y * a > 1 ? y : a; }

  // With p = (1 + tanh u) / 2, which one exp gives.
  static double logistic_dual(double y, double a, double z, double q) {
    double u = 0, p = 0.5;
    for (int i = 0; i < kSteps; ++i) {
      const double rate = 2 * p * (1 - p);
      const double step = (2 * u + y * z + q * (p - y * a)) / (2 + q * rate);
      if (std::abs(step) < kSettled) return y * (p - rate * step);
      u -= step;
      p = 1 / (1 + std::exp(-2 * u));
    }
    return y * p;
  }

  static double poisson_dual(double y, double a, double z, double q) {
    const double rest = y - a;
    double u = rest > 0 ? std::log(rest) : 0, mean = rest > 0 ? rest : 1;
    for (int i = 0; i < kSteps; ++i) {
      const double step = (u - z - q * (rest - mean)) / (1 + q * mean);
      if (std::abs(step) < kSettled) return y - mean * (1 - step);
      u -= step;
      mean = std::exp(u);
    }
    return y - mean;
  }

  Kind kind_;
};

}  // namespace ge
