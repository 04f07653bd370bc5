package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/ferrymq/ferry/internal/validate"
	"github.com/ferrymq/ferry/messaging"
)

var errTooLarge = withCode(ExitUsage, fmt.Errorf("it is larger than the %d MiB that a message can hold", messaging.MaxBodySize>>20))

// messageFlags describe what publish and call send.
type messageFlags struct {
	message messaging.Message
	headers []string
	ttl     positiveDuration
	file    string
	name    string
}

func (f *messageFlags) register(cmd *cobra.Command) {
	flags, m := cmd.Flags(), &f.message
	flags.SortFlags = false
	flags.StringVarP(&m.Queue, "queue", "q", "", "send to the work queue with this `NAME`")
	flags.StringVarP(&m.Topic, "topic", "t", "", "send to every subscription that matches this `TOPIC`")
	flags.StringVar(&m.Exchange, "exchange", "", "send to the AMQP exchange with this `NAME`")
	flags.StringVar(&m.RoutingKey, "routing-key", "", "the routing `KEY` for --exchange")
	flags.StringVarP(&f.file, "file", "f", "", "send this `FILE` byte for byte as one body; - is standard input")
	flags.StringArrayVarP(&f.headers, "header", "H", nil, "add a header, as `NAME=VALUE` (may be repeated)")
	flags.StringVar(&m.Key, "key", "", "the ordering `KEY`")
	flags.Var(&f.ttl, "ttl", "discard the message if it is not handled in this time")
	flags.StringVar(&m.ContentType, "content-type", "", "the body's media `TYPE`")
	flags.StringVar(&f.name, "name", "", "the sender's `NAME`, which subscribe --from selects")
	allowEmpty(cmd, "routing-key")
	completeFiles(cmd, "file")
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && unknown.GetSpecifiedShortnames() != "" {
			return fmt.Errorf("%w; if that is the body, put -- before it", err)
		}
		return err
	})
	cmd.Args = func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) > 1:
			return fmt.Errorf("there are %d arguments, and the body is the only one; put quotes around a body with spaces, and --queue or --topic before an address", len(args))
		case len(args) == 1 && f.file != "":
			return errors.New("the body is given twice, as an argument and with --file")
		case len(args) == 1 && args[0] == "-":
			return errors.New("to send all of standard input as one body, give --file -")
		}
		return nil
	}
}

// template returns the message without its body.
func (f *messageFlags) template() (messaging.Message, error) {
	m := f.message
	m.TTL = time.Duration(f.ttl)
	addresses := 0
	for _, address := range []string{m.Queue, m.Topic, m.Exchange} {
		if address != "" {
			addresses++
		}
	}
	switch {
	case m.RoutingKey != "" && m.Exchange == "":
		return m, usagef("--routing-key needs --exchange; for the default exchange, give --queue in its place")
	case addresses != 1:
		return m, usagef("say where to send, with exactly one of --queue, --topic and --exchange")
	}
	for _, header := range f.headers {
		cut := strings.IndexAny(header, "=:")
		if cut < 0 {
			return m, usagef("a --header has no value; write it as NAME=VALUE")
		}
		name, value := strings.TrimSpace(header[:cut]), header[cut+1:]
		if header[cut] == ':' { // as for curl
			value = strings.TrimSpace(value)
		}
		if _, twice := m.Headers[name]; twice {
			return m, usagef("the header %q is given twice; a name has one value", name)
		}
		if m.Headers == nil {
			m.Headers = map[string]string{}
		}
		m.Headers[name] = value
	}
	return m, validate.Message(&m)
}

// readBody returns the argument if there is one, else the file.
func (a *app) readBody(ctx context.Context, args []string, file string) ([]byte, error) {
	if len(args) > 0 {
		return []byte(args[0]), nil
	}
	return a.readAll(ctx, file, "the body")
}

// readAll reads a file that holds content, or standard input if it is "-".
func (a *app) readAll(ctx context.Context, file, content string) ([]byte, error) {
	source, what := a.Stdin, "standard input"
	if file != "-" {
		f, err := os.Open(file)
		if err != nil {
			return nil, usagef("--file: %w", err)
		}
		defer f.Close()
		source, what = f, file
	} else if a.StdinTerminal {
		a.notef("reading %s from the terminal; Ctrl-D ends it", content)
	}
	input := interruptible(ctx, source)
	defer input.Close()
	body, err := io.ReadAll(io.LimitReader(input, messaging.MaxBodySize+1))
	if len(body) > messaging.MaxBodySize {
		err = errTooLarge
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = withCode(ExitUsage, failure.Err)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", what, err)
	}
	return body, nil
}

// destination names where m goes.
func destination(m messaging.Message) string {
	switch {
	case m.Queue != "":
		return fmt.Sprintf("queue %q", m.Queue)
	case m.Topic != "":
		return fmt.Sprintf("topic %q", m.Topic)
	}
	return fmt.Sprintf("exchange %q with routing key %q", m.Exchange, m.RoutingKey)
}

// rewordNoRoute replaces the advice in a messaging.ErrNoRoute, which is for
// programmers, and returns any other error as it is.
func rewordNoRoute(err error, m messaging.Message) error {
	switch {
	case !isNoRoute(err):
		return err
	case m.Queue != "":
		err = fmt.Errorf("queue %q does not exist; check the name, or start its consumer first", m.Queue)
	case errors.Is(err, messaging.ErrNotFound):
		err = fmt.Errorf("exchange %q does not exist; check the name, or start the service that declares it", m.Exchange)
	default:
		err = fmt.Errorf("nobody subscribes to %s; check the name, or start the subscriber first", destination(m))
	}
	return withCode(ExitNotFound, err)
}

// isNoRoute reports whether a message is known to have reached no queue.
func isNoRoute(err error) bool {
	return errors.Is(err, messaging.ErrNoRoute) && !errors.Is(err, messaging.ErrUnconfirmed)
}
