package server

import (
	"cmp"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// fields reads an event's argument, where most settings have several names. A
// null counts as absent. It keeps the first error.
type fields struct {
	values map[string][]byte
	err    error
}

// maxFields is more than any event has, and bounds what a made-up one costs.
const maxFields = 64

func fieldsIn(objects ...[]byte) *fields {
	f := &fields{values: make(map[string][]byte)}
	for _, o := range objects {
		for key, value := range sio.Members(o) {
			if len(f.values) == maxFields {
				f.err = refuse(http.StatusBadRequest, "The event has over %d fields", maxFields)
			} else if string(value) != "null" {
				f.values[string(key)] = value
			}
		}
	}
	return f
}

func (f *fields) raw(names ...string) []byte {
	for _, name := range names {
		if value, ok := f.values[name]; ok {
			return value
		}
	}
	return nil
}

func (f *fields) flag(names ...string) bool {
	for _, name := range names {
		if sio.Truthy(f.values[name]) {
			return true
		}
	}
	return false
}

func (f *fields) name(names ...string) string {
	name, err := parseName(names[0], f.raw(names...))
	f.err = cmp.Or(f.err, err)
	return name
}

// duration gives fallback for one that is absent or not positive.
func (f *fields) duration(fallback time.Duration, names ...string) time.Duration {
	d, ok, err := parseDuration(names[0], f.raw(names...))
	if f.err = cmp.Or(f.err, err); !ok || d <= 0 {
		return fallback
	}
	return max(d, time.Millisecond)
}

func isAbsent(value []byte) bool { return value == nil || string(value) == "null" }

// parseName reads a name, which is empty if it is absent.
func parseName(field string, value []byte) (string, error) {
	name, ok := sio.String(value)
	if !ok && !isAbsent(value) || len(name) > messaging.MaxNameSize {
		return "", refuse(http.StatusBadRequest, "%s must be a string of at most %d bytes", field, messaging.MaxNameSize)
	}
	return name, nil
}

// parseDuration reads a number of seconds, or a string with an optional unit.
func parseDuration(field string, value []byte) (d time.Duration, present bool, err error) {
	text, isText := sio.String(value)
	if text = strings.ReplaceAll(strings.ToLower(text), " ", ""); !isText {
		text = string(value)
	}
	if isAbsent(value) || text == "" {
		return 0, false, nil
	}
	number, unit := text, time.Second
	if days, ok := strings.CutSuffix(text, "d"); ok {
		number, unit = days, 24*time.Hour
	}
	if n, err := strconv.ParseFloat(number, 64); err == nil && !math.IsNaN(n) {
		return time.Duration(max(min(n*float64(unit), float64(validate.MaxDuration)), -float64(validate.MaxDuration))), true, nil
	}
	if d, err = time.ParseDuration(text); err != nil {
		return 0, false, refuse(http.StatusBadRequest, `%s must be a number of seconds, or a string such as "500ms", "30s", "5m" or "1h"`, field)
	}
	return min(d, validate.MaxDuration), true, nil
}
