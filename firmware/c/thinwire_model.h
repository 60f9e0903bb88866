/* $origin
 * `thinwire export` wrote this folder. Export again instead of editing it. */
#ifndef THINWIRE_MODEL_H
#define THINWIRE_MODEL_H

#include <stdint.h>

/* The channels, and the values of any that hold text. */
$channels

#if USES_MQTT
/* MQTT topics. `site` is a string literal, which may be the "%s" of a format. */
$topics

#endif
$constants

$types

#endif
