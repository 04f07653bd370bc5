package client

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

var defaultRetry = messaging.RetryPolicy{MaxAttempts: 10, Delay: time.Second, MaxDelay: 5 * time.Minute, Backoff: 2}

// acceptRetry checks p and fills in its defaults.
func acceptRetry(p messaging.RetryPolicy) (messaging.RetryPolicy, error) {
	if err := cmp.Or(validate.Duration("Retry.Delay", p.Delay), validate.Duration("Retry.MaxDelay", p.MaxDelay)); err != nil {
		return p, err
	}
	p.MaxAttempts = cmp.Or(p.MaxAttempts, defaultRetry.MaxAttempts)
	p.Delay = cmp.Or(p.Delay, defaultRetry.Delay)
	p.MaxDelay = cmp.Or(p.MaxDelay, max(defaultRetry.MaxDelay, p.Delay))
	p.Backoff = cmp.Or(p.Backoff, defaultRetry.Backoff)
	switch {
	case p.MaxAttempts < -1:
		return p, validate.Errorf("Retry.MaxAttempts is %d; use -1 for no limit", p.MaxAttempts)
	case p.Backoff < 1 || math.IsNaN(p.Backoff):
		return p, validate.Errorf("Retry.Backoff is %v; it multiplies the delay, so it must be at least 1", p.Backoff)
	}
	return p, nil
}

// retryDelay is the wait after the given attempt, rounded up to a millisecond.
func retryDelay(p messaging.RetryPolicy, attempt int) time.Duration {
	delay := min(float64(p.Delay)*math.Pow(p.Backoff, float64(attempt-1)), float64(p.MaxDelay))
	return time.Duration(math.Ceil(delay/float64(time.Millisecond))) * time.Millisecond
}

// decide turns the result of an attempt into what the broker should do.
func decide(p *messaging.RetryPolicy, tag uint64, attempt int, status messaging.ConsumerStatus, cause error) driver.Settlement {
	switch {
	case status == messaging.Ack && cause == nil:
		return driver.Settlement{Tag: tag, Outcome: driver.Ack}
	case status == messaging.Drop:
		return driver.Settlement{Tag: tag, Outcome: driver.Dead, Reason: reason(cause, "dropped by its handler")}
	case p.MaxAttempts > 0 && attempt >= p.MaxAttempts:
		return driver.Settlement{Tag: tag, Outcome: driver.Dead, Reason: reason(cause, "requeued on its last attempt")}
	}
	return driver.Settlement{Tag: tag, Outcome: driver.Retry, Delay: retryDelay(*p, attempt)}
}

// reason is the text of cause as a broker can keep it, or else otherwise.
func reason(cause error, otherwise string) string {
	if cause == nil {
		return otherwise
	}
	// fmt survives an error whose Error method panics, as a typed nil's may.
	return cmp.Or(truncate(fmt.Sprint(cause), driver.MaxReasonSize), otherwise)
}

// checkSettlement checks the status given to Delivery.Settle.
func checkSettlement(status messaging.ConsumerStatus) error {
	if status != messaging.Ack && status != messaging.Requeue && status != messaging.Drop {
		return validate.Errorf("%v settles nothing; use Ack, Requeue or Drop", status)
	}
	return nil
}
