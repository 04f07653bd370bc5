package client

import (
	"context"
	"errors"
	"os"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A reporter passes events to the application's logger and callback.
type reporter struct {
	log     *zap.Logger
	onEvent func(messaging.Event)
	posted  chan messaging.Event
	running chan struct{} // a slot for each call of onEvent
}

const (
	// maxPosted bounds the driver's events that wait for a slow callback.
	maxPosted = 256
	// maxRunning bounds the calls of a callback that never returns.
	maxRunning = 1 << 16
	// callbackPatience is how long Ferry waits for a callback of the application's,
	// which may itself be waiting for Ferry: to close, say, or to publish.
	callbackPatience = 250 * time.Millisecond
)

func awaitCallback(returned <-chan struct{}) {
	patience := time.NewTimer(callbackPatience)
	defer patience.Stop()
	select {
	case <-returned:
	case <-patience.C:
	}
}

func newReporter(opts Options, address string) *reporter {
	log := opts.Logger
	switch {
	case log != nil:
	case opts.OnEvent != nil:
		log = zap.NewNop()
	default:
		encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
		core := zapcore.NewCore(encoder, zapcore.Lock(os.Stderr), zap.WarnLevel)
		log = zap.New(zapcore.NewSamplerWithOptions(core, time.Second, 100, 100))
	}
	return &reporter{
		log:     log.Named("ferry").With(zap.String("broker", address)),
		onEvent: opts.OnEvent,
		posted:  make(chan messaging.Event, maxPosted),
		running: make(chan struct{}, maxRunning),
	}
}

// report runs the application's code, so the caller holds no lock.
func (r *reporter) report(e messaging.Event) {
	level := zap.InfoLevel
	if e.Err != nil {
		level = zap.WarnLevel
	}
	if entry := r.log.Check(level, e.Kind.String()); entry != nil {
		entry.Write(eventFields(e)...)
	}
	if r.onEvent == nil {
		return
	}
	select {
	case r.running <- struct{}{}:
	default:
		return
	}
	returned := make(chan struct{})
	go func() {
		defer func() {
			<-r.running
			close(returned)
		}()
		r.onEvent(e)
	}()
	awaitCallback(returned)
}

func eventFields(e messaging.Event) []zap.Field {
	fields := make([]zap.Field, 0, 4)
	if e.Queue != "" {
		fields = append(fields, zap.String("queue", e.Queue))
	}
	if e.MessageID != "" {
		fields = append(fields, zap.String("message_id", e.MessageID))
	}
	fields = append(fields, zap.Error(e.Err))
	if p, ok := errors.AsType[*panicError](e.Err); ok {
		fields = append(fields, zap.ByteString("stack", p.stack))
	}
	return fields
}

// post has an event reported later, for a driver that must not be kept waiting.
func (r *reporter) post(e messaging.Event) {
	select {
	case r.posted <- e:
	default: // Health still tells the present state
	}
}

// relay reports posted events until ctx ends.
func (r *reporter) relay(ctx context.Context) {
	for {
		select {
		case e := <-r.posted:
			r.report(e)
		case <-ctx.Done():
			return
		}
	}
}

func deadLetterEvent(queue, messageID string, s driver.Settlement, cause error) messaging.Event {
	if cause == nil {
		cause = errors.New(s.Reason)
	}
	return messaging.Event{Kind: messaging.EventDeadLettered, Queue: queue, MessageID: messageID, Err: cause}
}
