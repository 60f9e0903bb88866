/* Statistics of a window, which skip what is not finite.
 *
 * They match Python's to the last bit, so the order of all arithmetic here matters. A window is
 * cut into panes, which are folded: the second half is laid on the first until one pane is left.
 */
#include "tw_private.h"

/* Returns a value of a window, the oldest first. */
static double value_at(const void *context, uint32_t index) {
  const tw_window *window = context;
  uint32_t age = window->lag + window->length - 1 - index;
  double value = tw_past(window->features, window->column, age);
#if USES_STANDARDISING
  if (window->is_scaled) value = (value - window->centre) / window->spread;
#endif
  return isfinite(value) ? value : NAN;
}

#if USES_FOLDS
/* What is summed, and the terms that each kind keeps. */
typedef enum { SUMS, SQUARES, MOMENTS, TIMED } summing;
enum { UPPER, LOWER };
enum { COUNT, MEAN, SECOND, THIRD, FOURTH };
enum { N, T, TT, X, TX, TERMS };

/* Clears half of a value's bits, so that many add up with no rounding. */
static double upper_part(double value) {
  union { double value; uint64_t bits; } both = {value};
  both.bits &= ~(uint64_t)0 << 26;
  return both.value;
}

static void sum_pane(const tw_window *window, summing kind, uint32_t pane, double *terms) {
  double upper = 0, lower = 0;
  uint32_t first = pane * window->pane, count = 0;
  for (int term = 0; term < TERMS; term++) terms[term] = 0;
  for (uint32_t place = 0; place < window->pane; place++) {
    double value = value_at(window, first + place);
    if (isnan(value)) continue;
    if (kind == SQUARES) {
      terms[0] += value * value;
      continue;
    }
    count++;
    upper += upper_part(value);
    lower += value - upper_part(value);
#if USES_SLOPE
    if (kind == TIMED) {
      terms[T] += place;
      terms[TT] += (double)place * place;
      terms[TX] += value * place;
    }
#endif
  }
  if (kind == SUMS) terms[UPPER] = upper, terms[LOWER] = lower;
  if (kind == TIMED) terms[N] = count, terms[X] = upper + lower;
#if USES_MOMENTS
  if (kind != MOMENTS || !count) return;
  terms[COUNT] = count;
  terms[MEAN] = (upper + lower) / count;
  for (uint32_t place = 0; place < window->pane; place++) {
    double value = value_at(window, first + place);
    if (isnan(value)) continue;
    double distance = value - terms[MEAN], square = distance * distance;
    terms[SECOND] += square;
#if USES_HIGHER_MOMENTS
    terms[THIRD] += square * distance;
    terms[FOURTH] += square * square;
#endif
  }
#endif
}

#if USES_HIGHER_MOMENTS
/* Makes the third and fourth powers those of the distances from another centre. */
static void move_centre(double *terms, double centre) {
  double n = terms[COUNT], d = terms[MEAN] - centre;
  terms[FOURTH] += d * (4 * terms[THIRD] + d * (6 * terms[SECOND] + n * d * d));
  terms[THIRD] += d * (3 * terms[SECOND] + n * d * d);
}

#endif
/* Joins to `a` the terms `b`, which lie `later` ticks after them. */
static void merge(summing kind, double *a, double *b, double later) {
  (void)kind, (void)later;
#if USES_MOMENTS
  if (kind == MOMENTS) {
    double count = a[COUNT] + b[COUNT], share = b[COUNT] / (count > 1 ? count : 1);
    double distance = b[MEAN] - a[MEAN], mean = distance * share + a[MEAN];
#if USES_HIGHER_MOMENTS
    move_centre(a, mean);
    move_centre(b, mean);
    a[THIRD] += b[THIRD];
    a[FOURTH] += b[FOURTH];
#endif
    a[SECOND] = distance * distance * (share * a[COUNT]) + a[SECOND] + b[SECOND];
    a[COUNT] = count;
    a[MEAN] = mean;
    return;
  }
#endif
#if USES_SLOPE
  if (kind == TIMED) {
    b[TT] += later * (2 * b[T] + later * b[N]);
    b[T] += later * b[N];
    b[TX] += later * b[X];
  }
#endif
  for (int term = 0; term < (kind == TIMED ? TERMS : 2); term++) a[term] += b[term];
}

/* Gives the terms that lie on a pane after some folds. */
static void folded(const tw_window *window, summing kind, int folds, uint32_t pane, double *terms) {
  if (!folds) {
    sum_pane(window, kind, pane, terms);
    return;
  }
  double other[TERMS];
  uint32_t half = window->length / window->pane >> folds;
  folded(window, kind, folds - 1, pane, terms);
  folded(window, kind, folds - 1, pane + half, other);
  merge(kind, terms, other, half * window->pane);
}

static void fold(const tw_window *window, summing kind, double *terms) {
  double odd_one[TERMS];
  uint32_t panes = window->length / window->pane;
  int folds = 0;
  while (panes >> folds > 1) folds++;
  folded(window, kind, folds, 0, terms);
  for (folds = 0; panes > 1; folds++, panes /= 2) {
    if (panes % 2 == 0) continue;
    folded(window, kind, folds, panes - 1, odd_one);
    merge(kind, terms, odd_one, (panes - 1) * window->pane);
  }
}

#endif
#if USES_MEAN
/* A mean that needs no rounding gets none, as that of a constant window. */
static double mean(const tw_window *window) {
  double sums[TERMS], count = window->count;
  fold(window, SUMS, sums);
  double fine = sums[UPPER] / count + sums[LOWER] / count + 0.0, upper = upper_part(fine);
  if (upper * count == sums[UPPER] && (fine - upper) * count == sums[LOWER]) return fine;
  return (sums[UPPER] + sums[LOWER] + 0.0) / count;
}

#endif
#if USES_SQUARES
/* Returns the sum of squared distances from the mean. */
static double squares(const tw_window *window) {
  double moments[TERMS];
  if (window->min == window->max) return 0;
  fold(window, MOMENTS, moments);
  return moments[SECOND];
}

#endif
static void survey(tw_window *window) {
  window->count = 0;
  window->min = window->max = NAN;
  for (uint32_t index = 0; index < window->length; index++) {
    double value = value_at(window, index);
    if (isnan(value)) continue;
    if (!window->count || value < window->min) window->min = value + 0.0;
    if (!window->count || value > window->max) window->max = value + 0.0;
    window->count++;
  }
}

void tw_window_open(tw_window *window, bool standardise) {
  window->is_scaled = false;
  survey(window);
#if USES_STANDARDISING
  if (!standardise) return;
  double spread = sqrt(squares(window) / window->count);
  window->centre = mean(window);
  window->spread = spread == 0 ? 1 : spread;
  window->is_scaled = true;
  window->pane = window->length;
  survey(window);
#else
  (void)standardise;
#endif
}

double tw_statistic(const tw_window *window, int kind, double argument) {
  double n = window->count;
#if USES_FOLDS
  double terms[TERMS];
  (void)terms;
#endif
  (void)argument;
  switch (kind) {
  case TW_MIN: return window->min;
  case TW_MAX: return window->max;
#if USES_PEAK_TO_PEAK
  case TW_PEAK_TO_PEAK: return window->max - window->min;
#endif
#if USES_SAMPLE
  case TW_SAMPLE: return value_at(window, (uint32_t)argument);
#endif
#if USES_MEAN
  case TW_MEAN: return mean(window);
#endif
#if USES_SUM
  case TW_SUM:
    fold(window, SUMS, terms);
    return terms[UPPER] + terms[LOWER] + 0.0;
#endif
#if USES_VAR
  case TW_VAR: return n > 1 ? squares(window) / (n - 1) : NAN;
#endif
#if USES_STD
  case TW_STD: return n > 1 ? sqrt(squares(window) / (n - 1)) : NAN;
#endif
#if USES_RMS
  case TW_RMS:
    fold(window, SQUARES, terms);
    return sqrt(terms[0] / n);
#endif
#if USES_CREST_FACTOR
  case TW_CREST_FACTOR:
    fold(window, SQUARES, terms);
    return fabs(-window->min > window->max ? window->min : window->max) / sqrt(terms[0] / n);
#endif
#if USES_SLOPE
  case TW_SLOPE:
    if (n < 2 || window->min == window->max) return n < 2 ? NAN : 0;
    fold(window, TIMED, terms);
    return (n * terms[TX] - terms[T] * terms[X]) / (n * terms[TT] - terms[T] * terms[T]) /
               argument + 0.0;
#endif
#if USES_SKEWNESS
  case TW_SKEWNESS:
    if (n < 3 || window->min == window->max) return NAN;
    fold(window, MOMENTS, terms);
    return n * sqrt(n - 1) / (n - 2) * (terms[THIRD] / (terms[SECOND] * sqrt(terms[SECOND]))) + 0.0;
#endif
#if USES_KURTOSIS
  case TW_KURTOSIS: {
    if (n < 4 || window->min == window->max) return NAN;
    fold(window, MOMENTS, terms);
    double excess = (n + 1) * n * (terms[FOURTH] / (terms[SECOND] * terms[SECOND])) - 3 * (n - 1);
    return excess * (n - 1) / ((n - 2) * (n - 3));
  }
#endif
#if USES_MEDIAN
  case TW_MEDIAN: return tw_median(value_at, window, window->length);
#endif
#if USES_PERCENTILE
  case TW_PERCENTILE: {
    if (!window->count) return NAN;
    double rank = argument * (n - 1);
    uint32_t whole = (uint32_t)rank;
    double low = tw_ranked(value_at, window, window->length, whole);
    double high = rank > whole ? tw_ranked(value_at, window, window->length, whole + 1) : low;
    return low + (high - low) * (rank - whole) + 0.0;
  }
#endif
#if USES_LAST
  case TW_LAST:
    for (uint32_t index = window->length; index--;) {
      if (!isnan(value_at(window, index))) return value_at(window, index);
    }
    return NAN;
#endif
#if USES_ZERO_CROSSINGS
  case TW_ZERO_CROSSINGS: {
    double before = NAN;
    uint32_t crossings = 0;
    for (uint32_t index = 0; index < window->length; index++) {
      double value = value_at(window, index);
      if (isnan(value)) continue;
      crossings += !isnan(before) && (value < 0) != (before < 0);
      before = value;
    }
    return window->count ? (double)crossings : NAN;
  }
#endif
  default: return n; /* TW_COUNT */
  }
}
