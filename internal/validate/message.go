package validate

import (
	"cmp"
	"time"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// MaxDuration bounds a TTL, an expiry or a retry delay. It is RabbitMQ's limit.
const MaxDuration = 10 * 365 * 24 * time.Hour

// Duration checks a duration that a broker has to keep.
func Duration(what string, d time.Duration) error {
	if d < 0 || d > MaxDuration {
		return Errorf("%s is %v; it must be between 0 and ten years", what, d)
	}
	return nil
}

// Message checks a message to publish.
func Message(m *messaging.Message) error {
	if len(m.Body) > messaging.MaxBodySize {
		return Errorf("Body is %d bytes; the limit is %d", len(m.Body), messaging.MaxBodySize)
	}
	if !m.Timestamp.IsZero() && m.Timestamp.Unix() < 0 {
		return Errorf("Timestamp %v is before 1970", m.Timestamp)
	}
	if err := address(m); err != nil {
		return err
	}
	if err := properties(m); err != nil || m.TTL == 0 && len(m.Headers) == 0 {
		return err
	}
	return cmp.Or(Duration("TTL", m.TTL), headers(m.Headers))
}

func address(m *messaging.Message) error {
	switch topic, queue, exchange := m.Topic != "", m.Queue != "", m.Exchange != ""; {
	case m.RoutingKey != "" && !exchange:
		return Errorf("RoutingKey needs an Exchange; for the default exchange, set Queue in its place")
	case topic && !queue && !exchange:
		return Topic(m.Topic)
	case queue && !topic && !exchange:
		return Name("Queue", m.Queue)
	case exchange && !topic && !queue:
		return cmp.Or(Name("Exchange", m.Exchange), text("RoutingKey", m.RoutingKey))
	case topic || queue:
		return Errorf("the message has more than one address; set only one of Topic, Queue and Exchange")
	default:
		return Errorf("the message has no address; set Topic, Queue or Exchange")
	}
}

func properties(m *messaging.Message) error {
	longest := max(len(m.ID), len(m.Key), len(m.ContentType), len(m.CorrelationID), len(m.ReplyTo),
		len(m.ContentEncoding), len(m.Type), len(m.AppID), len(m.UserID))
	if longest <= messaging.MaxNameSize {
		return nil
	}
	return cmp.Or(text("ID", m.ID), text("Key", m.Key), text("ContentType", m.ContentType),
		text("CorrelationID", m.CorrelationID), text("ReplyTo", m.ReplyTo), text("ContentEncoding", m.ContentEncoding),
		text("Type", m.Type), text("AppID", m.AppID), text("UserID", m.UserID))
}

// text checks a short string that may hold any bytes.
func text(what, s string) error {
	if len(s) > messaging.MaxNameSize {
		return tooLong(what, s)
	}
	return nil
}

func headers(h map[string]string) error {
	if len(h) == 0 {
		return nil
	}
	if len(h) > messaging.MaxHeaders {
		return Errorf("Headers has %d entries; the limit is %d", len(h), messaging.MaxHeaders)
	}
	size := 0
	for name, value := range h {
		switch {
		case name == "":
			return Errorf("a header's name is empty")
		case len(name) > messaging.MaxNameSize:
			return tooLong("header name", name)
		case !utf8.ValidString(name):
			return Errorf("header name %q is not valid UTF-8", name)
		case driver.ReservedHeader(name):
			return Errorf("header name %q is reserved for Ferry and the broker; choose another", name)
		}
		size += len(name) + len(value)
	}
	if size > messaging.MaxHeadersSize {
		return Errorf("Headers are %d bytes; the limit is %d", size, messaging.MaxHeadersSize)
	}
	return nil
}
