package client

import (
	"math"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// Brokers hold durable queues under these names, so a change would strand them.
func TestDerivedQueueNamesAreStable(t *testing.T) {
	for want, got := range map[string]string{
		"ferry.group.billing.orders/+.4cc56f50a4073ec6f71b":      deriveQueue("group", "billing", driver.Source{Pattern: "orders/+"}, 0),
		"ferry.durable.dash.#.from.station.38301f6968cf3e116091": deriveQueue("durable", "dash", driver.Source{Pattern: "#", From: "station"}, 0),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestDerivedQueueNamesFitAndDoNotCollide(t *testing.T) {
	long := strings.Repeat("é", 127)
	seen := map[string]bool{}
	for _, name := range []string{
		deriveQueue("group", "a.b", driver.Source{Pattern: "c"}, 0),
		deriveQueue("group", "a", driver.Source{Pattern: "b.c"}, 0),
		deriveQueue("group", "a", driver.Source{Pattern: "b.from.c"}, 0),
		deriveQueue("group", "a", driver.Source{Pattern: "b", From: "c"}, 0),
		deriveQueue("temp", long, driver.Source{Pattern: long, From: long}, 0),
		deriveQueue("temp", long, driver.Source{Pattern: long, From: long}, 1),
		deriveQueue("temp", long, driver.Source{Pattern: long, From: long + "x"}, 0),
	} {
		if seen[name] || len(name) > messaging.MaxNameSize || !utf8.ValidString(name) {
			t.Errorf("%q is repeated, too long or not UTF-8", name)
		}
		seen[name] = true
	}
}

func TestRetryDelay(t *testing.T) {
	for _, c := range []struct {
		policy  messaging.RetryPolicy
		attempt int
		want    time.Duration
	}{
		{messaging.RetryPolicy{}, 1, time.Second},
		{messaging.RetryPolicy{}, 9, 256 * time.Second},
		{messaging.RetryPolicy{}, 10, 5 * time.Minute},
		{messaging.RetryPolicy{}, math.MaxInt32, 5 * time.Minute},
		{messaging.RetryPolicy{Delay: time.Hour}, 3, time.Hour},
		{messaging.RetryPolicy{Delay: time.Minute, Backoff: 1}, 7, time.Minute},
		{messaging.RetryPolicy{Delay: time.Nanosecond}, 1, time.Millisecond},
	} {
		policy, err := acceptRetry(c.policy)
		if got := retryDelay(policy, c.attempt); err != nil || got != c.want {
			t.Errorf("%+v after attempt %d: got %v, %v; want %v", c.policy, c.attempt, got, err, c.want)
		}
	}
}

func TestNewIDIsARandomUUID(t *testing.T) {
	id, err := uuid.Parse(newID())
	if err != nil || id.Version() != 4 || id.Variant() != uuid.RFC4122 || id.String() == newID() {
		t.Errorf("got %v, %v", id, err)
	}
}
