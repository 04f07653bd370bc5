package amqp

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"strconv"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// Ferry's headers. They are a stored format, described in docs/rabbitmq.md.
// Times are Unix milliseconds unless they say otherwise.
const (
	headerFrom      = "ferry-from"
	headerKey       = "ferry-key"
	headerExpires   = "ferry-expires"
	headerTTL       = "ferry-ttl"  // nanoseconds, where the expiration property is not the TTL
	headerCall      = "ferry-call" // the call's deadline or 0, in place of headerExpires
	headerErrorCode = "ferry-error-code"
	headerError     = "ferry-error"

	// On a message that Ferry has moved to another queue.
	headerAttempt    = "ferry-attempt"
	headerExchange   = "ferry-exchange"
	headerRoutingKey = "ferry-routing-key"
	headerUser       = "ferry-user"
	headerDue        = "ferry-due"
	headerWake       = "ferry-wake"
	headerLosses     = "ferry-losses"
	headerReason     = "ferry-reason"
	headerDeadAt     = "ferry-dead-at" // Unix nanoseconds
)

const (
	// maxExpiration is the longest that every RabbitMQ version accepts.
	maxExpiration = math.MaxUint32 * time.Millisecond
	// maxPublishedHeaders leaves room in a frame for what a move adds.
	maxPublishedHeaders = 96 << 10
)

// A parcel is a message as it is published.
type parcel struct {
	exchange, key string
	mandatory     bool
	amqp091.Publishing
}

func (p *parcel) set(header string, value any) {
	if p.Headers == nil {
		p.Headers = Table{}
	}
	p.Headers[header] = value
}

// A codec maps Ferry's messages to AMQP's and back.
type codec struct {
	exchange  string // the one for topics
	user      string // the link's own, if known
	frameSize int
}

// encode fills in p, reusing its table of headers.
func (c *codec) encode(b *driver.Batch, m *driver.Outbound, p *parcel) error {
	clear(p.Headers)
	p.Publishing = amqp091.Publishing{
		Headers:         p.Headers,
		ContentType:     m.ContentType,
		ContentEncoding: m.ContentEncoding,
		DeliveryMode:    amqp091.Persistent,
		Priority:        m.Priority,
		CorrelationId:   m.CorrelationID,
		ReplyTo:         m.ReplyTo,
		MessageId:       m.ID,
		Timestamp:       m.Timestamp,
		Type:            m.Type,
		UserId:          m.UserID,
		AppId:           m.AppID,
		Body:            m.Body,
	}
	if m.Transient {
		p.DeliveryMode = amqp091.Transient
	}
	switch {
	case m.Queue != "":
		// RabbitMQ 3 returns a direct reply even when it has delivered it.
		p.exchange, p.key, p.mandatory = "", m.Queue, !isDirectReply(m.Queue)
	case m.Topic != "":
		p.exchange, p.key, p.mandatory = c.exchange, swapSeparators(m.Topic), b.Mandatory
	default:
		p.exchange, p.key, p.mandatory = m.Exchange, m.RoutingKey, b.Mandatory
	}
	p.mandatory = p.mandatory && b.Mode == driver.Confirm

	if m.Native != nil {
		if err := p.setNative(m.Native); err != nil {
			return fmt.Errorf("%w Native headers: %w", messaging.ErrInvalid, err)
		}
	}
	for name, value := range m.Headers {
		p.set(name, value)
	}
	if b.From != "" {
		p.set(headerFrom, b.From)
	}
	if m.Key != "" {
		p.set(headerKey, m.Key)
	}
	if m.Failure != nil {
		p.set(headerErrorCode, m.Failure.Code)
		p.set(headerError, m.Failure.Message)
	}
	life := lifetime{m.Call, m.TTL, m.Expires}
	if m.Call || m.Expires.IsZero() {
		life.write(p, life.left())
	} else {
		life.write(p, m.TTL)
	}
	return p.checkSize(min(c.frameSize, maxPublishedHeaders))
}

func (p *parcel) setNative(native any) error {
	table, err := toTable(native)
	for name, value := range table {
		if driver.ReservedHeader(name) {
			return fmt.Errorf("the name %q is reserved", name)
		}
		p.set(name, value)
	}
	return err
}

// checkSize refuses properties that overflow a frame, at which the broker
// would close the socket.
func (p *parcel) checkSize(frameSize int) error {
	const framing = 48 // the frame's own fields, and the properties' lengths and numbers
	size := framing + fieldSize(p.Headers) + len(p.ContentType) + len(p.ContentEncoding) + len(p.CorrelationId) +
		len(p.ReplyTo) + len(p.Expiration) + len(p.MessageId) + len(p.Type) + len(p.UserId) + len(p.AppId)
	if size > frameSize {
		return fmt.Errorf("%w: headers and properties take %d bytes, and %d fit in a frame; move some to the body",
			messaging.ErrInvalid, size, frameSize)
	}
	return nil
}

// A lifetime is when a message stops being worth handling.
type lifetime struct {
	call    bool
	ttl     time.Duration // as published
	expires time.Time
}

func lifetimeOf(d *amqp091.Delivery) (life lifetime) {
	deadline, call := number(d.Headers, headerCall)
	if life.call = call; !call {
		deadline, _ = number(d.Headers, headerExpires)
	}
	if d.Expiration == "" && d.Headers["x-death"] != nil {
		return life // the broker dead-lettered it, which ends its expiry
	}
	if deadline > 0 {
		life.expires = time.UnixMilli(deadline)
	}
	if ttl, ok := number(d.Headers, headerTTL); ok || call {
		life.ttl = time.Duration(max(ttl, 0))
	} else if d.Expiration != "" {
		ms, _ := strconv.ParseInt(d.Expiration, 10, 44) // the broker has checked it
		life.ttl = time.Duration(ms) * time.Millisecond
	}
	return life
}

func (life lifetime) over() bool { return !life.expires.IsZero() && time.Now().After(life.expires) }

// left is how long the broker should keep the message: zero for ever.
func (life lifetime) left() time.Duration {
	if life.expires.IsZero() {
		return 0
	}
	return max(time.Until(life.expires), time.Millisecond)
}

// write records the lifetime, and has the broker discard p after expiration
// unless that is zero.
func (life lifetime) write(p *parcel, expiration time.Duration) {
	var deadline int64
	if !life.expires.IsZero() {
		deadline = ceilMilli(life.expires)
	}
	if life.call {
		p.set(headerCall, deadline)
	} else if deadline != 0 {
		p.set(headerExpires, deadline)
	}
	var impliedTTL time.Duration
	if p.Expiration = ""; expiration > 0 && expiration < maxExpiration {
		expiration = (expiration + time.Millisecond - 1).Truncate(time.Millisecond)
		p.Expiration = strconv.FormatInt(expiration.Milliseconds(), 10)
		if !life.call {
			impliedTTL = expiration
		}
	}
	if life.ttl != impliedTTL {
		p.set(headerTTL, int64(life.ttl))
	}
}

func ceilMilli(t time.Time) int64 { return t.Add(time.Millisecond - 1).UnixMilli() }

// decode fills in, which shares nothing with d unless shareBody is set.
func (c *codec) decode(d *amqp091.Delivery, shareBody bool, in *driver.Inbound) {
	life := lifetimeOf(d)
	in.Message = messaging.Message{
		Body:            d.Body,
		ID:              d.MessageId,
		Key:             text(d.Headers, headerKey),
		TTL:             life.ttl,
		ContentType:     d.ContentType,
		CorrelationID:   d.CorrelationId,
		ReplyTo:         d.ReplyTo,
		ContentEncoding: d.ContentEncoding,
		Type:            d.Type,
		AppID:           d.AppId,
		UserID:          c.userOf(d),
		Timestamp:       d.Timestamp,
		Priority:        d.Priority,
		Transient:       d.DeliveryMode != amqp091.Persistent,
	}
	if len(d.Body) == 0 {
		in.Body = nil
	} else if !shareBody {
		in.Body = bytes.Clone(d.Body)
	}
	switch exchange, key := addressOf(d); {
	case exchange == "":
		in.Queue = key
	case exchange == c.exchange && isTopicKey(key):
		in.Topic = swapSeparators(key)
	default:
		in.Exchange, in.RoutingKey = exchange, key
	}
	decodeHeaders(d.Headers, &in.Message)
	in.From, in.Attempt, in.Redelivered, in.Tag = text(d.Headers, headerFrom), attemptOf(d), d.Redelivered, d.DeliveryTag
	in.Call, in.Expires = life.call, life.expires
	if code, failed := d.Headers[headerErrorCode].(string); failed {
		in.Failure = &messaging.RemoteError{Code: code, Message: text(d.Headers, headerError)}
	}
}

// decodeHeaders puts the strings in Headers and, if there are other types too,
// everything in Native.
func decodeHeaders(headers Table, m *messaging.Message) {
	var native Table
	for name, value := range headers {
		if driver.ReservedHeader(name) {
			continue
		}
		if s, ok := value.(string); ok {
			if m.Headers == nil {
				m.Headers = make(map[string]string, len(headers))
			}
			m.Headers[name] = s
			continue
		}
		if native == nil {
			native = make(Table, len(headers))
		}
		native[name] = cloneField(value)
	}
	if native != nil {
		for name, s := range m.Headers {
			native[name] = s
		}
		m.Native = native
	}
}

func attemptOf(d *amqp091.Delivery) int { return max(count(d.Headers, headerAttempt), 1) }

// addressOf is where d was first published.
func addressOf(d *amqp091.Delivery) (exchange, key string) {
	if key, moved := d.Headers[headerRoutingKey].(string); moved && d.Exchange == "" {
		return text(d.Headers, headerExchange), key
	}
	return d.Exchange, d.RoutingKey
}

// userOf is the user that published d. Anyone can write a header, so the one
// that a move leaves is believed only if the broker says that our user moved it.
func (c *codec) userOf(d *amqp091.Delivery) string {
	first, moved := d.Headers[headerUser].(string)
	switch {
	case !moved:
		return d.UserId
	case d.UserId == c.user && c.user != "":
		return first
	}
	return ""
}

// forward makes the parcel that moves d to queue, with its Attempt and first
// address. The caller writes its lifetime, which forward returns.
func (c *codec) forward(d *amqp091.Delivery, queue string) (parcel, lifetime) {
	p := parcel{key: queue, mandatory: true, Publishing: amqp091.Publishing{
		Headers:         maps.Clone(d.Headers),
		ContentType:     d.ContentType,
		ContentEncoding: d.ContentEncoding,
		DeliveryMode:    d.DeliveryMode,
		Priority:        d.Priority,
		CorrelationId:   d.CorrelationId,
		ReplyTo:         d.ReplyTo,
		MessageId:       d.MessageId,
		Timestamp:       d.Timestamp,
		Type:            d.Type,
		AppId:           d.AppId,
		Body:            d.Body,
	}}
	maps.DeleteFunc(p.Headers, func(name string, _ any) bool {
		switch name {
		case headerFrom, headerKey, headerErrorCode, headerError, headerAttempt:
			return false
		}
		return driver.ReservedHeader(name)
	})
	exchange, key := addressOf(d)
	if p.set(headerRoutingKey, key); exchange != "" {
		p.set(headerExchange, exchange)
	}
	if user := c.userOf(d); user != "" {
		p.UserId = c.user
		p.set(headerUser, user)
	}
	life := lifetimeOf(d)
	if life.expires.IsZero() && life.ttl > 0 { // another client's message, of unknown age
		life.expires = time.Now().Add(life.ttl)
	}
	return p, life
}
