// Package validate checks names, topics, messages and topologies against the
// limits that hold on every transport. Its errors wrap messaging.ErrInvalid.
package validate

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
)

// Errorf returns a messaging.ErrInvalid with the given cause.
func Errorf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", messaging.ErrInvalid, fmt.Sprintf(format, args...))
}

// Name checks a name that may be empty. what says which, as in "Group".
func Name(what, name string) error {
	if len(name) > messaging.MaxNameSize {
		return tooLong(what, name)
	}
	for i := range len(name) {
		if c := name[i]; c < ' ' || c > '~' {
			return unusualName(what, name)
		}
	}
	return nil
}

// RequiredName checks a name that may not be empty.
func RequiredName(what, name string) error {
	if name == "" {
		return Errorf("%s is empty", what)
	}
	return Name(what, name)
}

func unusualName(what, name string) error {
	if !utf8.ValidString(name) {
		return Errorf("%s %q is not valid UTF-8", what, name)
	}
	if strings.ContainsFunc(name, unicode.IsControl) {
		return Errorf("%s %q holds a control character", what, name)
	}
	return nil
}

func tooLong(what, text string) error {
	return Errorf("%s %.32q… is %d bytes; the limit is %d", what, text, len(text), messaging.MaxNameSize)
}

// Topic checks a topic to publish to.
func Topic(topic string) error {
	if err := RequiredName("Topic", topic); err != nil {
		return err
	}
	for i := range len(topic) {
		if c := topic[i]; (c == '+' || c == '#' || c == '*') &&
			(i == 0 || topic[i-1] == '/') && (i == len(topic)-1 || topic[i+1] == '/') {
			return Errorf("Topic %q has the wildcard %q; a message goes to one topic, and only a subscription takes a pattern", topic, string(c))
		}
	}
	return nil
}

// Pattern checks a subscription's topic pattern.
func Pattern(pattern string) error {
	if err := RequiredName("Topic", pattern); err != nil {
		return err
	}
	if right := respell(pattern); right != pattern {
		return Errorf(`pattern %q: levels are split by "/", "+" is one whole level and a final "#" is all the rest; did you mean %q?`, pattern, right)
	}
	return nil
}

// respell returns the valid pattern nearest to one that may be spelled as for
// AMQP or a shell.
func respell(pattern string) string {
	const wildcards = "+#*"
	if !strings.ContainsAny(pattern, wildcards) {
		return pattern
	}
	if !strings.Contains(pattern, "/") {
		pattern = strings.ReplaceAll(pattern, ".", "/")
	}
	levels := strings.Split(pattern, "/")
	for i, level := range levels {
		switch {
		case i == len(levels)-1 && (strings.Contains(level, "#") || level == "**"):
			levels[i] = "#"
		case strings.ContainsAny(level, wildcards):
			levels[i] = "+"
		}
	}
	return strings.Join(levels, "/")
}
