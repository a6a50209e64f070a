// JSDoc types for the JSON records that the daemon's API sends (see docs/console.md).
//
// This module contains no code, and the browser never loads it. It states the units and array
// shapes once for all other modules. Property names in snake_case are JSON keys of the API.

/**
 * A half-open range of channels.
 *
 * @typedef {object} ChannelRange
 * @property {number} first The first channel of the range.
 * @property {number} stop The channel after the last one of the range.
 */

/**
 * A contiguous range of channels that belongs to the zone `name`. A zone can have several.
 *
 * @typedef {ChannelRange & {name: string}} ZoneRange
 */

/**
 * A range of channels that has been unmonitored since the ISO 8601 UTC timestamp `since`.
 *
 * @typedef {ChannelRange & {since: string}} UnmonitoredRange
 */

/**
 * The response of `GET site`.
 *
 * @typedef {object} Site
 * @property {string} [name]
 * @property {?string} [time_zone] The name of the site's time zone, or null if it has none.
 * @property {string} [utc_offset] The current offset of that time zone, such as "+13:00".
 * @property {boolean} [is_line] True for a fibre, and false for point sensors.
 * @property {boolean} [has_feed] False until the feed has started.
 * @property {number} channels The channel count of the feed, or else of the latest history, or 0.
 * @property {?number} [rate_hz] The sample rate.
 * @property {?number} [spacing_m] The distance between adjacent channels.
 * @property {string[]} labels The alarm labels, with the highest priority first.
 * @property {{name: string, id: string, simulated: boolean, has_gate: boolean}[]} models
 * @property {string[]} zones The zone names.
 * @property {ZoneRange[]} zone_runs In ascending order of channel.
 * @property {?number[][]} [positions] The breakpoints of the piecewise linear distance map, with
 *   shape (point, 2). The columns are the channel and the position in metres.
 * @property {{name: string, channel: number, latitude: ?number, longitude: ?number}[]} sensors
 * @property {?number[][]} [route] Shape (point, 3). The columns are the longitude and the latitude
 *   in degrees, and the position in metres.
 * @property {{name: string, latitude: number, longitude: number}[]} [landmarks] The named points of
 *   the route's file.
 */

/**
 * The reason why a zone is disarmed.
 *
 * @typedef {object} DisarmedZone
 * @property {?number} remaining_s The time until a suppression expires, or null for a schedule.
 * @property {string} source "operator" if an operator suppressed the zone.
 * @property {?string} reason
 * @property {?string} operator
 */

/**
 * A range of channels in which a site bundle misses threats that its base model would detect.
 *
 * @typedef {object} DesensitisedRange
 * @property {"raised_threshold" | "learnt_nuisance"} cause
 * @property {?string} label The label whose threshold is raised.
 * @property {number} first The first channel.
 * @property {number} stop The channel after the last.
 * @property {?number} from_m
 * @property {?number} to_m
 */

/**
 * The response of `GET status`.
 *
 * @typedef {object} Status
 * @property {boolean} online False if the daemon has stopped detecting.
 * @property {string} time The daemon's clock, as an ISO 8601 UTC timestamp.
 * @property {?number} sample_time_s The current Unix time on the clock that timestamps samples.
 * @property {string} revision Changes when the alarms change.
 * @property {string} site_revision Changes when the site changes.
 * @property {Record<string, string>} faults The message of each open fault, by kind.
 * @property {Record<string, string>} fault_since The ISO 8601 UTC start of each fault, by kind.
 * @property {Record<string, string>} fault_notified When each fault opened or last became worse.
 * @property {boolean} commissioned Whether an operator has accepted the baseline.
 * @property {Record<string, number>} sensitivity_loss_db The rise of in-band noise, by zone.
 * @property {DesensitisedRange[]} desensitised
 * @property {Record<string, string>} acknowledged_faults The operator's name, by fault kind.
 * @property {Record<string, DisarmedZone>} off_watch The disarmed zones, by name.
 * @property {string[]} alarm_zones The names of the zones that have an ongoing alarm.
 * @property {UnmonitoredRange[]} unwatched
 * @property {number} watched_share The monitored fraction of the armed channels, from 0 to 1.
 * @property {Permit[]} permits
 * @property {Record<string, string>} fault_severities
 * @property {string} url The URL of the feed.
 * @property {Record<string, ?number>} feed The feed's cumulative counters.
 * @property {Record<string, number>} recent The counters for the last minute.
 * @property {?number} latency_s The age of the latest analysed sample.
 * @property {number} load The fraction of the time for which the detector is busy.
 * @property {OtherSite[]} other_sites
 * @property {Record<string, ?string>} outputs Each output's error message, or null if it works.
 */

/**
 * One item of `GET alarms`.
 *
 * @typedef {object} Alarm
 * @property {number} id
 * @property {string} state "end" once the alarm has ended.
 * @property {string} label
 * @property {number} score From 0 to 1.
 * @property {string} model
 * @property {?string} model_id
 * @property {string} time The start, as an ISO 8601 UTC timestamp.
 * @property {number} start_s The start, in stream time.
 * @property {number} end_s The end so far, in stream time.
 * @property {number} channel
 * @property {?string} sensor
 * @property {?number} position_m
 * @property {?number} latitude In degrees.
 * @property {?number} longitude In degrees.
 * @property {?string} zone
 * @property {?string[]} zones Every zone that the alarm has passed through.
 * @property {"info" | "warning" | "critical"} severity
 * @property {?string} [permit] The id of the permit that covers the activity.
 * @property {?string} [direction] "increasing", "decreasing" or "across".
 * @property {number} [vehicle_count] More than 1 for continuous traffic.
 * @property {?number} speed_m_s Positive up the line, and negative down it.
 * @property {?number[][]} track Shape (point, 2). The columns are the stream time in seconds and
 *   the channel.
 * @property {?string} acknowledged The ISO 8601 UTC timestamp of the acknowledgement.
 * @property {?string} acknowledged_by
 * @property {?string} verdict "true" or "nuisance".
 * @property {?string} judged_by The operator who gave the verdict.
 * @property {?string} true_label The label that the operator gave with the verdict.
 * @property {?string} note
 * @property {boolean} journalled False if the alarm could not be written to the journal.
 */

/**
 * A region of channels and time that an operator labels for training.
 *
 * @typedef {object} LabelledSpan
 * @property {number} [id] Present only if the span is stored.
 * @property {string} [label] Present only if the span is stored.
 * @property {number} first_channel
 * @property {number} last_channel Inclusive.
 * @property {number} since_s Unix time.
 * @property {number} until_s Unix time.
 */

/**
 * An image with one byte for each pixel.
 *
 * @typedef {object} EncodedImage
 * @property {number} width In pixels.
 * @property {number} height In pixels.
 * @property {string} bytes Base64 of an array with shape (height, width). 0 means unmonitored.
 */

/**
 * A current or future work permit. It has either a zone or a range of positions.
 *
 * @typedef {object} Permit
 * @property {string} permit The id.
 * @property {"active" | "planned"} state
 * @property {?string} zone
 * @property {?number} from_m
 * @property {?number} to_m
 * @property {?string[]} labels Null means all labels.
 * @property {?string} from A UTC timestamp, or null if the permit has no start.
 * @property {string} until
 * @property {string} reason
 * @property {string} source "operator" or "site file".
 * @property {?string} operator
 */

/**
 * The latest known state of another board's site.
 *
 * @typedef {object} OtherSite
 * @property {string} site Its name.
 * @property {boolean} online
 * @property {?string} problem Why its present state is unknown.
 * @property {?string} console_url
 * @property {Alarm[]} current_alarms Each has only the fields that a row displays.
 * @property {Record<string, string>} faults The messages, by kind.
 * @property {Record<string, "warning" | "critical">} fault_severities
 * @property {Record<string, string>} acknowledged_faults
 */

export {};
